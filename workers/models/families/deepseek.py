"""DeepSeek-V2, V3 and R1: latent attention, grouped routing, shared experts and leading dense layers."""

from typing import Any

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.spec import LatentAttention, ModelSpec, Names


def describe_v2(config: ModelConfig) -> ModelSpec:
    config.require("scoring_func", "softmax")
    config.require("norm_topk_prob", False)  # its own code and transformers disagree on what that means
    config.require("mlp_bias", False)
    routing = Routing(
        config.count("num_experts_per_tok"), normalizes=False, scale=config.number("routed_scaling_factor", 1)
    )
    if config.require("topk_method", "greedy", "group_limited_greedy") != "greedy":
        routing = routing._replace(groups=config.count("n_group"), top_groups=config.count("topk_group"))
    return _describe(config, routing)


def describe_v3(config: ModelConfig) -> ModelSpec:
    return _describe(config, sigmoid_routing(config))


def sigmoid_routing(config: ModelConfig) -> Routing:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    return Routing(
        top_k=config.count("num_experts_per_tok"),
        groups=config.count("n_group"),
        top_groups=config.count("topk_group"),
        sigmoid=True,
        normalizes=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 0),
    )


def expert_layout(config: ModelConfig) -> dict[str, Any]:
    """Those fields of a `ModelSpec`. The layer for predicting further tokens lies past the depth, and is not read."""
    config.require("moe_layer_freq", 1)
    inner = config.count("moe_intermediate_size")
    return {
        "experts": config.experts(),
        "expert_width": inner,
        "names": Names(
            shared=tuple(f"mlp.shared_experts.{name}" for name in Names.expert), prediction_marker="eh_proj"
        ),
        "shared_width": inner * config.count("n_shared_experts", 0, least=0),
        "dense_layers": tuple(range(config.count("first_k_dense_replace", least=0))),
        "dense_width": config.count("intermediate_size"),
    }


def _describe(config: ModelConfig, routing: Routing) -> ModelSpec:
    plain_dim, rotary_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    rope = config.rope(rotary_dim, theta=10_000)
    attention = LatentAttention(
        query_heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank", 0, least=0),
        rank=config.count("kv_lora_rank"),
        plain_dim=plain_dim,
        rotary_dim=rotary_dim,
        value_dim=config.count("v_head_dim"),
        scale=(plain_dim + rotary_dim) ** -0.5 * (rope.yarn.latent_scale if rope.yarn else 1),
        bias=config.flag("attention_bias", False),
        interleaved=config.flag("rope_interleave", True),
    )
    outline = config.outline(positions=4096, eps=1e-6)
    return ModelSpec(**outline, **expert_layout(config), attention=attention, rope=rope, routing=routing)
