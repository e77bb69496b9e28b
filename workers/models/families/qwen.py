"""Qwen's: the second has biases and a gated shared expert, and the third a norm on each head."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.spec import ModelSpec, Names

_SHARED = Names(
    shared=tuple(f"mlp.shared_expert.{name}" for name in Names.expert),
    shared_gate="mlp.shared_expert_gate",
    unused=(r".*\.shared_expert_gate\.weight",),  # transformers saves it even if the shared expert has no width
)


def describe_v2(config: ModelConfig) -> ModelSpec:
    spec = _describe(config)
    every_other = range(0, min(config.count("max_window_layers", 28, least=0), spec.depth), 2)
    return replace(
        spec,
        attention=replace(config.heads(), qkv_bias=config.flag("qkv_bias", True)),
        names=_SHARED,
        shared_width=config.count("shared_expert_intermediate_size", least=0),
        windowed_layers=config.windowed_layers(every_other) if spec.window else (),
    )


def describe_v3(config: ModelConfig) -> ModelSpec:
    spec, biased = _describe(config), config.flag("attention_bias", False)
    return replace(
        spec,
        attention=replace(config.heads(), qkv_bias=biased, output_bias=biased, norms="head"),
        windowed_layers=tuple(range(spec.depth if spec.window else 0)),
    )


def _describe(config: ModelConfig) -> ModelSpec:
    outline, heads = config.outline(positions=32_768, eps=1e-6), config.heads()
    step, listed = config.count("decoder_sparse_step", 1), config.items("mlp_only_layers")
    dense_layers = tuple(layer for layer in range(outline["depth"]) if layer in listed or (layer + 1) % step)
    return ModelSpec(
        **outline,
        attention=heads,
        rope=config.rope(heads.head_dim, theta=10_000),
        experts=config.experts(),
        expert_width=config.count("moe_intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok"), normalizes=config.flag("norm_topk_prob", False)),
        dense_layers=dense_layers,
        dense_width=config.count("intermediate_size") if dense_layers else 0,
        window=config.count("sliding_window", 0, least=0) if config.flag("use_sliding_window", False) else 0,
    )
