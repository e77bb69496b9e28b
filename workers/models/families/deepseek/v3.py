"""DeepSeek-V2, V3 and R1: latent attention, grouped routing, shared experts and leading dense layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.dense_mlp import DenseMlp, mlp_modules
from moesaic.workers.models.layers.layer import FeedForwardSpec, LayerSpec, MixerSpec
from moesaic.workers.models.layers.mixers.latent_attention import LatentAttention
from moesaic.workers.models.layers.mixers.sparse_attention import SparseAttention
from moesaic.workers.models.layers.model_spec import ModelSpec, Prediction
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm


def describe_v2(config: ModelConfig) -> ModelSpec:
    config.require("scoring_func", "softmax")
    config.require("norm_topk_prob", False)  # its own code and transformers disagree on what that means
    config.require("mlp_bias", False)
    routing = Routing(
        config.count("num_experts_per_tok"), normalizes=False, scale=config.number("routed_scaling_factor", 1)
    )
    if config.require("topk_method", "greedy", "group_limited_greedy") != "greedy":
        routing = routing._replace(groups=config.count("n_group"), top_groups=config.count("topk_group"))
    return stack(config, [latent_attention(config)] * config.depth, routing)


def describe_v3(config: ModelConfig, **fields: Any) -> ModelSpec:
    return stack(config, [latent_attention(config)] * config.depth, sigmoid_routing(config), **fields)


def sigmoid_routing(config: ModelConfig) -> Routing:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    return Routing(
        top_k=config.count("num_experts_per_tok"),
        groups=config.count("n_group"),
        top_groups=config.count("topk_group"),
        sigmoid=True,
        normalizes=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 0),
    )


def feed_forward_parts(config: ModelConfig, routing: Routing) -> list[FeedForwardSpec]:
    """For each layer: a dense MLP in the first few, and routed and shared experts in the rest."""
    config.require("moe_layer_freq", 1)
    inner = config.count("moe_intermediate_size")
    shared_width = inner * config.count("n_shared_experts", 0, least=0)
    shared = DenseMlp(shared_width, mlp_modules("mlp.shared_experts")) if shared_width else None
    moe = Moe(config.experts(), inner, routing, shared)
    dense = DenseMlp(config.count("intermediate_size"))
    if kinds := config.layer_kinds("mlp_layer_types", ("dense", "sparse")):
        return [dense if kind == "dense" else moe for kind in kinds]
    dense_layers = config.count("first_k_dense_replace", least=0)
    return [dense if layer < dense_layers else moe for layer in range(config.depth)]


def latent_attention(config: ModelConfig) -> LatentAttention:
    plain_dim = config.count("qk_nope_head_dim")
    rope = config.rope(config.count("qk_rope_head_dim"), theta=10_000)
    return LatentAttention(
        query_heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank", 0, least=0),
        rank=config.count("kv_lora_rank"),
        plain_dim=plain_dim,
        value_dim=config.count("v_head_dim"),
        scale=(plain_dim + rope.dim) ** -0.5 * (rope.yarn.latent_scale if rope.yarn else 1),
        rope=rope,
        bias=config.flag("attention_bias", False),
        interleaved=config.flag("rope_interleave", True),
    )


def stack(config: ModelConfig, mixers: Sequence[MixerSpec], routing: Routing, **fields: Any) -> ModelSpec:
    """DeepSeek-V3's model around a mixer for each layer. `fields` go to its `ModelSpec`."""
    residual = PreNorm(config.number("rms_norm_eps", 1e-6))
    parts = zip(mixers, feed_forward_parts(config, routing), strict=True)
    layers = [LayerSpec(mixer, feed_forward, residual) for mixer, feed_forward in parts]
    return config.model(layers, positions=4096, prediction=prediction(layers), **fields)


def prediction(layers: Sequence[LayerSpec]) -> Prediction:
    """The prediction layer (MTP), stored as one more layer like the last. It never shares an indexer's selection."""
    last = layers[-1]
    assert isinstance(last.residual, PreNorm)
    mixer = replace(last.mixer, selects=True) if isinstance(last.mixer, SparseAttention) else last.mixer
    layer = LayerSpec(mixer, last.feed_forward, replace(last.residual, final_module="shared_head.norm"))
    prefix = f"model.layers.{len(layers)}."
    return Prediction(layer, prefix, prefix, embedding_norm="enorm", row_norm="hnorm", joining="eh_proj")
