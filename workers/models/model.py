"""Opening a model folder with the family that its config.json names."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moesaic.protos.contracts.checkpoint_files import Digests, digest_small_files
from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.find_matrix import MXFP4, Matrices, check_quantization
from moesaic.workers.models.checkpoint.index import Checkpoint, RemoteShard
from moesaic.workers.models.checkpoint.weight_map import ModelWeights
from moesaic.workers.models.families import FAMILIES
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.locate_weights import locate
from moesaic.workers.models.spec import ModelSpec
from moesaic.workers.models.unused_tensors import refuse_unread


@dataclass(frozen=True)
class Model:
    folder: Path
    spec: ModelSpec
    weights: ModelWeights
    sampled_fingerprint: str  # names the file of hot experts, which is only a hint, so fine-tunes may share it
    small_digests: Digests = field(default_factory=dict)  # of the configs, the tokenizer and the chat templates
    weight_digests: Digests = field(default_factory=dict)  # of the shards and their index

    @property
    def digests(self) -> Digests:
        return {**self.small_digests, **self.weight_digests}

    @property
    def fingerprint(self) -> str:
        """Equal for two folders only if every byte that decides the answers is."""
        return hashlib.sha256(str(sorted(self.digests.items())).encode()).hexdigest()[:16]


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


def open_model(folder: Path, remote: Mapping[str, RemoteShard] | None = None) -> Model:
    """Checks that every weight is there, whoever will load it, and that nothing else is. It reads a shard whole only
    if it does not know its digest. The weights of `remote` shards are described, but cannot be read.
    """
    spec = describe_model(folder)
    small_files = digest_small_files(folder)
    checkpoint = Checkpoint(folder, remote)
    weights = locate(spec, Matrices(checkpoint, ModelConfig.read(folder).values.get("quantization_config")))
    refuse_unread(spec, checkpoint)
    sampled = hashlib.sha256(f"{spec}{checkpoint.sampled_digest}".encode()).hexdigest()[:16]
    return Model(folder, spec, weights, sampled, small_files, checkpoint.digests())
