"""Gemma 4: windows on most layers, wider heads on the rest, and a dense MLP beside the routed experts."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Activation, Routing
from moesaic.workers.models.checkpoint.expert_storage import PlainExperts
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.config.values import Values
from moesaic.workers.models.layers.dense_mlp import DenseMlp
from moesaic.workers.models.layers.gate import GateSpec
from moesaic.workers.models.layers.layer import FeedForwardSpec, LayerSpec
from moesaic.workers.models.layers.mixers.grouped_attention import GroupedAttention
from moesaic.workers.models.layers.model_spec import ModelSpec, TensorNames
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.sandwich import Sandwich

_GELU = Activation("gelu_tanh")
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1_000_000, "partial_rotary_factor": 0.25},
}


def describe(config: ModelConfig) -> ModelSpec:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", None, "vision")
    config.require("num_kv_shared_layers", 0)
    if inputs := config.count("hidden_size_per_layer_input", 256, least=0):
        raise config.wrong(
            "hidden_size_per_layer_input", inputs, "0, since embeddings for each layer are not supported"
        )
    residual = Sandwich(config.number("rms_norm_eps", 1e-6), config.flag("enable_moe_block", False))
    feed_forward = _feed_forward(config, residual.has_experts)
    every_layer_but_the_sixth = [layer for layer in range(config.depth) if (layer + 1) % 6]
    windows = config.windows(config.count("sliding_window", 512), every_layer_but_the_sixth)
    windows[-1] = 0  # whatever layer_types says
    layers = [
        LayerSpec(_attention(config, layer, window, residual.eps), feed_forward, residual)
        for layer, window in enumerate(windows)
    ]
    model = config.model(
        layers,
        positions=131_072,
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_cap=config.number("final_logit_softcapping", 0) if "final_logit_softcapping" in config.values else 0,
        unused_tensors=(r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\..*",),
        names=(TensorNames("model.language_model."), TensorNames()),
    )
    return replace(model, tied_embeddings=config.flag("tie_word_embeddings", True))


def _feed_forward(config: ModelConfig, has_experts: bool) -> FeedForwardSpec:
    dense = DenseMlp(config.count("intermediate_size"), activation=_GELU)
    if not has_experts:
        return dense
    return Moe(
        experts=config.experts(),
        expert_width=config.count("moe_intermediate_size"),
        routing=Routing(config.count("top_k_experts")),
        shared=dense,
        gate=GateSpec(expert_scales="router.per_expert_scale"),
        activation=_GELU,
        modules=("",),
        gate_modules=("router.proj",),
        storage=PlainExperts(other_parents=("moe",)),
    )


def _attention(config: ModelConfig, layer: int, window: int, eps: float) -> GroupedAttention:
    values_from_keys = config.flag("attention_k_eq_v", False) and not window
    head_dim = config.count("head_dim", 256)
    kv_heads = config.count("num_key_value_heads", 4)
    if "per_layer_config" in config.values:  # as transformers saves it
        listed = Values(
            config.path, {key.lstrip("0") or "0": own for key, own in config.section("per_layer_config").items()}
        )
        own = Values(config.path, listed.section(str(layer)))
        head_dim = own.count("head_dim", head_dim)
        kv_heads = own.count("num_key_value_heads", kv_heads)
    elif not window:
        head_dim = config.count("global_head_dim", 512)
        kv_heads = config.count("num_global_key_value_heads", kv_heads) if values_from_keys else kv_heads
    kind = "sliding_attention" if window else "full_attention"
    biased = config.flag("attention_bias", False)
    return GroupedAttention(
        query_heads=config.count("num_attention_heads"),
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=1.0,
        rope=config.rope_from((config.section("rope_parameters") or _ROPES).get(kind), head_dim, theta=10_000),
        window=window,
        qkv_bias=biased,
        output_bias=biased,
        norms="head",
        norm_eps=eps,
        norms_values=True,
        values_from_keys=values_from_keys,
    )
