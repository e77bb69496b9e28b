"""Kimi K2.5's text model and GLM-4.7-Flash: DeepSeek-V3 under other names or with other defaults."""

from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.families.deepseek.v3 import describe_v3
from moesaic.workers.models.layers.model_spec import ModelSpec, TensorNames

_KIMI_ROOT = "language_model.model."
_KIMI_NAMES = (
    *(
        TensorNames(
            _KIMI_ROOT, head="language_model.lm_head", layers=own, marker=f"{_KIMI_ROOT}{own}.0.input_layernorm.weight"
        )
        for own in ("layers", "blocks")  # transformers writes the second when it is asked for the published names
    ),
    TensorNames("model.language_model."),
)
_KIMI_VISION = r"(model\.)?(vision_tower|mm_projector)\..*"


def describe_kimi_k25(config: ModelConfig) -> ModelSpec:
    return describe_v3(config, names=_KIMI_NAMES, unused_tensors=(_KIMI_VISION,))


def describe_glm_lite(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(rms_norm_eps=1e-5, first_k_dense_replace=1, n_shared_experts=1)
    return describe_v3(config.with_defaults(max_position_embeddings=202_752))
