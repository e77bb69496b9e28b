"""Opening a model folder with the family that its config.json names."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint import Checkpoint
from moesaic.workers.models.config import ModelConfig
from moesaic.workers.models.families import FAMILIES
from moesaic.workers.models.locating import locate
from moesaic.workers.models.matrices import Matrices, check_quantization
from moesaic.workers.models.spec import ModelSpec
from moesaic.workers.models.weights import ModelWeights


@dataclass(frozen=True)
class Model:
    folder: Path
    spec: ModelSpec
    weights: ModelWeights
    fingerprint: str


def describe_model(folder: Path) -> ModelSpec:
    """Reads config.json alone, so that a model can be refused before its weights are downloaded."""
    config = ModelConfig.read(folder)
    if (model_type := str(config.values.get("model_type"))) not in FAMILIES:
        has_experts = "expert" in str(config.values) or "moe" in model_type
        kind = "mixture-of-experts model" if has_experts else "dense model, with no experts,"
        raise CheckpointError(
            f"this is a {kind} whose model_type '{model_type}' is not supported; supported: {', '.join(FAMILIES)}"
        )
    if quantization := config.values.get("quantization_config"):
        check_quantization(quantization)
    return FAMILIES[model_type](config)


def open_model(folder: Path) -> Model:
    """Checks that every weight is there, whoever will load it, and reads none."""
    spec, checkpoint = describe_model(folder), Checkpoint(folder)
    fingerprint = hashlib.sha256(f"{spec}{checkpoint.fingerprint}".encode()).hexdigest()[:16]
    matrices = Matrices(checkpoint, ModelConfig.read(folder).values.get("quantization_config"))
    return Model(folder, spec, locate(spec, matrices), fingerprint)
