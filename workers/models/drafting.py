"""The two kinds of model that can draft tokens for another. Nothing here loads a weight."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from moesaic.protos.contracts.checkpoint_files import read_json
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.model_spec import ModelSpec, ModelWeights, Prediction
from moesaic.workers.models.layers.norm import Norm
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm
from moesaic.workers.models.model import Model


class PredictionInputs(NamedTuple):
    """Where the weights lie that make a prediction layer's input."""

    embedding_norm: Norm
    row_norm: Norm
    joining: Projection
    eps: float


def prediction_model(model: Model) -> tuple[Model, PredictionInputs]:
    """The checkpoint's prediction layer, as a model of one layer."""
    assert model.matrices
    prediction = _prediction_of(model.spec)
    if prediction.prefix + prediction.joining not in model.matrices:
        raise ConfigError(
            f"speculation.method is mtp, but this checkpoint has no {prediction.prefix}{prediction.joining}.weight:"
            " its prediction layer was left out. Use suffix"
        )
    spec, weights, inputs = _locate(model.spec, model.weights, model.matrices)
    return replace(model, spec=spec, weights=weights, popularity_names=()), inputs


def prediction_sizes(
    spec: ModelSpec, weights: ModelWeights, matrices: Matrices, element_bytes: int
) -> tuple[ModelSpec, int]:
    """The prediction layer as a model, and its memory with all its experts."""
    own_spec, own, inputs = _locate(spec, weights, matrices)
    experts = sum(sum(layer.expert_format.part_bytes(element_bytes)) * len(layer.experts) for layer in own.moe_layers)
    return own_spec, own.layers[0].memory_bytes(element_bytes) + inputs.joining.memory_bytes(element_bytes) + experts


def as_draft_model(draft: Model, main: Model) -> Model:
    """Check that `draft` can draft for `main`. It shares that model's blocks, so all its layers keep every token."""
    if draft.spec.cache.has_states:
        raise ConfigError("speculation.draft_model has recurrent layers, which a draft model may not have")
    own, wanted = _vocabulary(draft.folder), _vocabulary(main.folder)
    if own and wanted and own != wanted:
        raise ConfigError("speculation.draft_model has another vocabulary than the model, and must have the same")
    if not (own and wanted) and draft.spec.vocab_size != main.spec.vocab_size:
        raise ConfigError(
            f"speculation.draft_model has a vocabulary of {draft.spec.vocab_size:,} tokens, and the model one of"
            f" {main.spec.vocab_size:,}"
        )
    return replace(draft, spec=replace(draft.spec, keeps_every_token=True))


def _prediction_of(spec: ModelSpec) -> Prediction:
    if not spec.prediction:
        raise ConfigError(
            "speculation.method is mtp, which needs the prediction layer of DeepSeek-V3, DeepSeek-V3.2, GLM, Qwen3-Next"
            " or Qwen3.5. Use suffix"
        )
    return spec.prediction


def _locate(
    spec: ModelSpec, main: ModelWeights, matrices: Matrices
) -> tuple[ModelSpec, ModelWeights, PredictionInputs]:
    prediction = _prediction_of(spec)
    around = LayerTensors(matrices, prediction.prefix, spec.width)
    layer = prediction.layer.locate(LayerTensors(matrices, prediction.layer_prefix, spec.width))
    rule = prediction.layer.residual
    assert isinstance(rule, PreNorm)
    weights = replace(main, layers=(layer,), ends=rule.locate_ends(around), memories=())
    norms = rule.locate_norm(around, prediction.embedding_norm), rule.locate_norm(around, prediction.row_norm)
    joining = around.projection({prediction.joining: spec.width}, 2 * spec.width)
    inputs = PredictionInputs(*norms, joining, rule.eps)
    return replace(spec, layers=(prediction.layer,), embedding_scale=1.0, drafting=None, memories=()), weights, inputs


def _vocabulary(folder: Path) -> object:
    """The tokens without the added ones, in which a family's models often differ. None without a tokenizer.json."""
    path = folder / "tokenizer.json"
    return read_json(path).get("model", {}).get("vocab") if path.exists() else None
