"""OLMoE: one norm over all of a token's queries and one over its keys, and softmax over all experts."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm


def describe(config: ModelConfig) -> ModelSpec:
    biased = config.flag("attention_bias", False)
    residual = PreNorm(config.number("rms_norm_eps", 1e-5))
    attention = replace(
        config.grouped_attention(theta=10_000),
        qkv_bias=biased,
        output_bias=biased,
        norms="whole",
        norm_eps=residual.eps,
        clip=config.number("clip_qkv", 0) if "clip_qkv" in config.values else 0,
    )
    routing = Routing(config.count("num_experts_per_tok", 8), normalizes=config.flag("norm_topk_prob", False))
    moe = Moe(config.experts(), config.count("intermediate_size"), routing)
    return config.model([LayerSpec(attention, moe, residual)] * config.depth, positions=4096)
