"""IBM's Granite MoE: softmax over the top experts, and four scalar multipliers."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.spec import ModelSpec, Names

_NAMES = Names(
    moe=("block_sparse_moe",),
    gate=("router.layer", "router"),
    fused=(("input_linear.weight", "output_linear.weight"), *Names.fused),
    shared=("shared_mlp.input_linear", "shared_mlp.output_linear"),
)


def describe(config: ModelConfig) -> ModelSpec:
    heads, biased = config.heads(), config.flag("attention_bias", False)
    return ModelSpec(
        **config.outline(positions=2048, eps=1e-6),
        attention=replace(heads, scale=config.number("attention_multiplier", 1.0), qkv_bias=biased, output_bias=biased),
        rope=config.rope(heads.head_dim, theta=10_000),
        experts=config.experts(),
        expert_width=config.count("intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok", 2)),
        names=_NAMES,
        shared_width=config.count("shared_intermediate_size", 0, least=0),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_divisor=config.number("logits_scaling", 1.0),
    )
