"""Opening a model folder with the family that its config.json names."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint import Checkpoint
from moesaic.workers.models.config import ModelConfig
from moesaic.workers.models.families import FAMILIES
from moesaic.workers.models.locating import locate
from moesaic.workers.models.matrices import MXFP4, Matrices, check_quantization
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
    if (other := folder / "hf_quant_config.json").exists():  # config.json may not mention it, or say something else
        check_quantization({"quant_method": f"modelopt, in {other.name}"})
    quantization: Any = config.values.get("quantization_config")
    form, spec = check_quantization(quantization) if quantization else None, FAMILIES[model_type](config)
    if form and (form == MXFP4) != spec.names.interleaved:
        raise CheckpointError(
            f"quantization '{quantization['quant_method']}' is not supported for {model_type};"
            " gpt_oss takes only mxfp4, and no other family takes that"
        )
    if yarn := spec.rope.yarn:  # Qwen's users add it without raising max_position_embeddings
        return replace(spec, max_positions=max(spec.max_positions, int(yarn.factor * yarn.original_positions)))
    return spec


def open_model(folder: Path) -> Model:
    """Checks that every weight is there, whoever will load it, and reads none."""
    spec, checkpoint = describe_model(folder), Checkpoint(folder)
    fingerprint = hashlib.sha256(f"{spec}{checkpoint.fingerprint}".encode()).hexdigest()[:16]
    matrices = Matrices(checkpoint, ModelConfig.read(folder).values.get("quantization_config"))
    return Model(folder, spec, locate(spec, matrices), fingerprint)
