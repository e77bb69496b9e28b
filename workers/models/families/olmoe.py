"""OLMoE: one norm over all of a token's queries and one over its keys, and softmax over all experts."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.spec import ModelSpec


def describe(config: ModelConfig) -> ModelSpec:
    heads, biased = config.heads(), config.flag("attention_bias", False)
    clip = config.number("clip_qkv", 0) if "clip_qkv" in config.values else 0
    return ModelSpec(
        **config.outline(positions=4096, eps=1e-5),
        attention=replace(heads, qkv_bias=biased, output_bias=biased, norms="whole", clip=clip),
        rope=config.rope(heads.head_dim, theta=10_000),
        experts=config.experts(),
        expert_width=config.count("intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok", 8), normalizes=config.flag("norm_topk_prob", False)),
    )
