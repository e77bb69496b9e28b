"""MiniMax-M2: Mixtral's names, sigmoid routing, and one norm over all of a token's queries and one over its keys."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.checkpoint.expert_storage import PlainExperts
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.gate import GateSpec
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm


def describe(config: ModelConfig) -> ModelSpec:
    # The maker's code reads these, and transformers takes them for granted.
    config.require("scoring_func", "sigmoid")
    config.require("use_routing_bias", True)
    config.require("use_qk_norm", True)
    config.require("qk_norm_type", "per_layer")
    config.require("shared_intermediate_size", 0)
    residual = PreNorm(config.number("rms_norm_eps", 1e-6))
    head_dim = config.count("head_dim", 128)
    rotary_share = config.count("rotary_dim", head_dim) / head_dim
    attention = replace(
        config.grouped_attention(5_000_000, head_dim, rotary_share), norms="whole", norm_eps=residual.eps
    )
    moe = Moe(
        experts=config.experts(),
        expert_width=config.count("intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok", 8), sigmoid=True),
        gate=GateSpec(merit_bias="{module}.e_score_correction_bias"),
        modules=("block_sparse_moe", "mlp"),
        storage=PlainExperts(matrices=("w1", "w3", "w2")),
    )
    return config.model([LayerSpec(attention, moe, residual)] * config.depth, positions=196_608)
