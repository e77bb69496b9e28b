"""Opening a model folder with the family that its config.json names."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models import granite
from moesaic.workers.models.checkpoint import Checkpoint
from moesaic.workers.models.compressed import Matrices, check_quantization
from moesaic.workers.models.config import ModelConfig
from moesaic.workers.models.spec import ModelSpec, ModelWeights


class Family(Protocol):
    def describe(self, config: ModelConfig) -> ModelSpec: ...

    def locate(self, spec: ModelSpec, matrices: Matrices) -> ModelWeights: ...

    def expert_modules(self, layer: int, expert: int) -> tuple[str, ...]:
        """The names of an expert's gate, up and down matrices, in a checkpoint that stores each by itself."""


FAMILIES: dict[str, Family] = {"granitemoe": granite, "granitemoeshared": granite}


@dataclass(frozen=True)
class Model:
    folder: Path
    spec: ModelSpec
    weights: ModelWeights
    fingerprint: str


def describe_model(folder: Path) -> tuple[Family, ModelSpec]:
    """Reads config.json alone, so that a model can be refused before its weights are downloaded."""
    config = ModelConfig(folder)
    model_type = str(config.values.get("model_type"))
    if model_type not in FAMILIES:
        raise CheckpointError(f"model_type '{model_type}' is not supported; supported: {', '.join(FAMILIES)}")
    if quantization := config.values.get("quantization_config"):
        check_quantization(quantization)
    family = FAMILIES[model_type]
    return family, family.describe(config)


def open_model(folder: Path) -> Model:
    """Checks that every weight is there, whoever will load it, and reads none."""
    family, spec = describe_model(folder)
    checkpoint = Checkpoint(folder)
    fingerprint = hashlib.sha256(f"{spec}{checkpoint.fingerprint}".encode()).hexdigest()[:16]
    matrices = Matrices(checkpoint, ModelConfig(folder).values.get("quantization_config"))
    return Model(folder, spec, family.locate(spec, matrices), fingerprint)
