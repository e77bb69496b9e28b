"""Mixtral: softmax over the top experts, and a window on every layer or on none."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.checkpoint.expert_storage import PlainExperts
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm


def describe(config: ModelConfig) -> ModelSpec:
    attention = replace(config.grouped_attention(theta=1_000_000), window=config.count("sliding_window", 0, least=0))
    moe = Moe(
        experts=config.experts(),
        expert_width=config.count("intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok", 2)),
        modules=("block_sparse_moe", "mlp"),
        storage=PlainExperts(matrices=("w1", "w3", "w2")),
    )
    residual = PreNorm(config.number("rms_norm_eps", 1e-5))
    return config.model([LayerSpec(attention, moe, residual)] * config.depth, positions=131_072)
