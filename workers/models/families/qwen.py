"""Qwen2-MoE, which has biases and a gated shared expert, and Qwen3-MoE, which has a norm on each head."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.dense_mlp import DenseMlp, mlp_modules
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.mixers.grouped_attention import GroupedAttention
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm

_UNUSED = (r".*\.shared_expert_gate\.weight",)  # transformers saves it even if the shared expert has no width


def describe_v2(config: ModelConfig) -> ModelSpec:
    attention = replace(config.grouped_attention(theta=10_000), qkv_bias=config.flag("qkv_bias", True))
    shared_width = config.count("shared_expert_intermediate_size", least=0)
    shared = DenseMlp(shared_width, mlp_modules("mlp.shared_expert"), "mlp.shared_expert_gate")
    every_other = range(0, config.count("max_window_layers", 28, least=0), 2)
    window = _window(config)
    windows = config.windows(window, every_other) if window else [0] * config.depth
    layers = _layers(config, attention, windows, shared if shared_width else None)
    return config.model(layers, positions=32_768, unused_tensors=_UNUSED)


def describe_v3(config: ModelConfig) -> ModelSpec:
    biased = config.flag("attention_bias", False)
    attention = replace(config.grouped_attention(theta=10_000), qkv_bias=biased, output_bias=biased, norms="head")
    return config.model(_layers(config, attention, [_window(config)] * config.depth, None), positions=32_768)


def _window(config: ModelConfig) -> int:
    return config.count("sliding_window", 0, least=0) if config.flag("use_sliding_window", False) else 0


def _layers(
    config: ModelConfig, attention: GroupedAttention, windows: list[int], shared: DenseMlp | None
) -> list[LayerSpec]:
    residual = PreNorm(config.number("rms_norm_eps", 1e-6))
    routing = Routing(config.count("num_experts_per_tok"), normalizes=config.flag("norm_topk_prob", False))
    moe = Moe(config.experts(), config.count("moe_intermediate_size"), routing, shared)
    moe_every = config.count("decoder_sparse_step", 1)
    listed_as_dense = config.items("mlp_only_layers")
    layers = []
    for index, window in enumerate(windows):
        is_dense = index in listed_as_dense or (index + 1) % moe_every != 0
        mixer = replace(attention, window=window, norm_eps=residual.eps)
        layers.append(LayerSpec(mixer, DenseMlp(config.count("intermediate_size")) if is_dense else moe, residual))
    return layers
