"""Opening a model folder with the family that its config.json names."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models import granite
from moesaic.workers.models.checkpoint import Checkpoint
from moesaic.workers.models.config import ModelConfig
from moesaic.workers.models.spec import ModelSpec, ModelWeights


class Family(Protocol):
    def describe(self, config: ModelConfig) -> ModelSpec: ...

    def locate(self, spec: ModelSpec, checkpoint: Checkpoint) -> ModelWeights: ...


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
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise CheckpointError(f"quantized checkpoints ('{method}') are not supported; use BF16, F16 or F32 weights")
    family = FAMILIES[model_type]
    return family, family.describe(config)


def open_model(folder: Path) -> Model:
    """Checks that every weight is there, whoever will load it, and reads none."""
    family, spec = describe_model(folder)
    checkpoint = Checkpoint(folder)
    fingerprint = hashlib.sha256(f"{spec}{checkpoint.fingerprint}".encode()).hexdigest()[:16]
    return Model(folder, spec, family.locate(spec, checkpoint), fingerprint)
