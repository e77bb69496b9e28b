"""GLM-4.5 and its kin: DeepSeek-V3's experts behind grouped-query attention, of whose heads a part rotates."""

from dataclasses import replace

from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.families.deepseek.v3 import feed_forward_parts, prediction, sigmoid_routing
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm


def describe(config: ModelConfig) -> ModelSpec:
    residual = PreNorm(config.number("rms_norm_eps", 1e-5))
    attention = replace(
        config.grouped_attention(theta=10_000, rotary_share=0.5),
        qkv_bias=config.flag("attention_bias", False),
        norms="head" if config.flag("use_qk_norm", False) else "none",
        norm_eps=residual.eps,
    )
    layers = [LayerSpec(attention, part, residual) for part in feed_forward_parts(config, sigmoid_routing(config))]
    return config.model(layers, positions=131_072, prediction=prediction(layers))
