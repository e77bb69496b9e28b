"""IBM's Granite MoE: softmax over the top experts, and four scalar multipliers."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.checkpoint.expert_storage import STACKED, PlainExperts
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.dense_mlp import DenseMlp
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm

_SHARED_MODULES = ("shared_mlp.input_linear", "shared_mlp.output_linear")


def describe(config: ModelConfig) -> ModelSpec:
    biased = config.flag("attention_bias", False)
    attention = replace(
        config.grouped_attention(theta=10_000),
        scale=config.number("attention_multiplier", 1.0),
        qkv_bias=biased,
        output_bias=biased,
    )
    shared_width = config.count("shared_intermediate_size", 0, least=0)
    moe = Moe(
        experts=config.experts(),
        expert_width=config.count("intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok", 2)),
        shared=DenseMlp(shared_width, _SHARED_MODULES) if shared_width else None,
        modules=("block_sparse_moe",),
        gate_modules=("router.layer", "router"),
        storage=PlainExperts(stacks=(("input_linear.weight", "output_linear.weight"), STACKED)),
    )
    residual = PreNorm(config.number("rms_norm_eps", 1e-6), config.number("residual_multiplier", 1.0))
    return config.model(
        [LayerSpec(attention, moe, residual)] * config.depth,
        positions=2048,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_divisor=config.number("logits_scaling", 1.0),
    )
