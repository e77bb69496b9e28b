"""What the config's `speculation` section means for one model."""

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.protos.contracts.settings import ELEMENT_BYTES, SpeculationSettings
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.drafting import as_draft_model, prediction_model, prediction_sizes
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.model import Model
from moesaic.workers.weight_sizes import WeightSizes


def speculation_method(config: Config) -> str:
    """ "auto" never loads weights that the user has not asked for."""
    speculation = config.speculation
    method: str = or_auto(speculation.method, "draft" if speculation.draft_model else "suffix")
    if method == "draft" and not speculation.draft_model:
        raise ConfigError("speculation.method is draft, which needs speculation.draft_model")
    if method in ("suffix", "mtp") and speculation.draft_model:
        raise ConfigError(f"speculation.draft_model is set, but speculation.method is {method}, which takes none")
    return method


def speculation_settings(config: Config, model: Model) -> SpeculationSettings:
    method = speculation_method(config)
    tokens = or_auto(config.speculation.tokens, None)
    if method != "draft":
        return SpeculationSettings(method, tokens)
    assert model.draft
    assert config.speculation.draft_model
    return SpeculationSettings(
        method, tokens, config.speculation.draft_model, model.draft.folder, tuple(model.draft.digests)
    )


def drafting_sizes(config: Config, model: Model, dtype: str) -> tuple[ModelSpec | None, int]:
    """The model that drafts, and the size of its weights. Raises `ConfigError` if the method does not fit."""
    method = speculation_method(config)
    if method == "mtp":
        prediction_model(model)
        assert model.matrices
        return prediction_sizes(model.spec, model.weights, model.matrices, ELEMENT_BYTES[dtype])
    if method == "draft":
        assert model.draft
        draft = as_draft_model(model.draft, model)
        return draft.spec, WeightSizes.exact(draft.spec, draft.weights, dtype).all_bytes
    return None, 0
