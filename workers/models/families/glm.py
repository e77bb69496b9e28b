"""GLM-4.5 and its kin: DeepSeek-V3's experts behind grouped-query attention, of whose heads a part rotates."""

from dataclasses import replace

from moesaic.workers.models.families.deepseek import expert_layout, sigmoid_routing
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.spec import ModelSpec


def describe(config: ModelConfig) -> ModelSpec:
    heads, has_norms = config.heads(), config.flag("use_qk_norm", False)
    return ModelSpec(
        **config.outline(positions=131_072, eps=1e-5),
        **expert_layout(config),
        attention=replace(heads, qkv_bias=config.flag("attention_bias", False), norms="head" if has_norms else "none"),
        rope=config.rope(heads.head_dim, theta=10_000, share=0.5),
        routing=sigmoid_routing(config),
    )
