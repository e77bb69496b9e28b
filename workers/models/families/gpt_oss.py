"""OpenAI's gpt-oss: a window on every other layer, attention sinks, and experts with biases and a clamp."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Clamp, Routing
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.spec import ModelSpec, Names

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: ModelConfig) -> ModelSpec:
    outline, heads, biased = (
        config.outline(positions=131_072, eps=1e-5),
        config.heads(64),
        config.flag("attention_bias", True),
    )
    return ModelSpec(
        **outline,
        attention=replace(heads, qkv_bias=biased, output_bias=biased, sinks=True),
        rope=config.rope(heads.head_dim, theta=150_000, otherwise=_YARN),
        experts=config.experts(),
        expert_width=config.count("intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok", 4)),
        names=Names(gate=("router",), interleaved=True),
        gate_bias=True,
        clamp=Clamp(config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)),
        windowed_layers=config.windowed_layers(range(0, outline["depth"], 2)),
        window=config.count("sliding_window", 128),
    )
