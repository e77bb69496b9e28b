"""OpenAI's gpt-oss: a window on every other layer, attention sinks, and experts with biases and a clamp."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Activation, Routing
from moesaic.workers.models.checkpoint.expert_storage import InterleavedExperts
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.gate import GateSpec
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: ModelConfig) -> ModelSpec:
    biased = config.flag("attention_bias", True)
    attention = replace(
        config.grouped_attention(theta=150_000, head_dim=64, default_rope=_YARN),
        qkv_bias=biased,
        output_bias=biased,
        sinks=True,
    )
    moe = Moe(
        experts=config.experts(),
        expert_width=config.count("intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok", 4)),
        gate=GateSpec(biased=True),
        activation=Activation("gpt_oss", config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)),
        gate_modules=("router",),
        storage=InterleavedExperts(),
    )
    residual = PreNorm(config.number("rms_norm_eps", 1e-5))
    windows = config.windows(config.count("sliding_window", 128), default_layers=range(0, config.depth, 2))
    layers = [LayerSpec(replace(attention, window=window), moe, residual) for window in windows]
    return config.model(layers, positions=131_072)
