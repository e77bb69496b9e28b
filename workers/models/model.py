"""Opening a model folder with the family that its config.json names."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from moesaic.protos.contracts.checkpoint_files import Digests, digest_small_files
from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.checkpoint.described import DescribedMatrices
from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.index import Checkpoint, RemoteShard
from moesaic.workers.models.checkpoint.schemes.activations import Activations
from moesaic.workers.models.checkpoint.schemes.read_scheme import read_scheme
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.families import FAMILIES
from moesaic.workers.models.kv_dtype import with_kv_dtype
from moesaic.workers.models.layers.model_spec import ModelSpec, ModelWeights
from moesaic.workers.models.old_popularity_name import old_popularity_name
from moesaic.workers.models.unused_tensors import refuse_unused


@dataclass(frozen=True)
class Model:
    """An opened checkpoint: what the model is, and where each weight lies. No weight has been loaded."""

    folder: Path
    spec: ModelSpec
    weights: ModelWeights
    # The file of hot experts is written under the first name, and looked for under all. It is only a hint, so they
    # come from samples of the weights, and fine-tunes may share them.
    popularity_names: tuple[str, ...]
    small_digests: Digests = field(default_factory=dict)  # of the configs, the tokenizer and the chat templates
    weight_digests: Digests = field(default_factory=dict)  # of the shards and their index
    activations: Activations = field(default_factory=Activations)
    format_name: str = ""  # of its quantized matrices, if it has any
    matrices: Matrices | None = field(default=None, compare=False, repr=False)  # where further weights are found
    draft: "Model | None" = None  # the one that `speculation.draft_model` names, where a deployment is laid out

    @property
    def digests(self) -> Digests:
        return {**self.small_digests, **self.weight_digests}

    @property
    def fingerprint(self) -> str:
        """A hash that two folders share only if they agree in every byte that decides the answers."""
        return hashlib.sha256(str(sorted(self.digests.items())).encode()).hexdigest()[:16]

    def with_kv_dtype(self, kv_dtype: str) -> Self:
        return replace(self, spec=with_kv_dtype(self.spec, kv_dtype))


class Foretold(NamedTuple):
    """A model's weights as its configs describe them. They have shapes and forms, but cannot be read."""

    weights: ModelWeights
    activations: Activations  # these two are as in `Model`
    format_name: str
    dense_quantization: Quantization | None  # of most weights in the layers, outside the routed experts
    matrices: Matrices


def describe_model(folder: Path) -> ModelSpec:
    """A model's spec, from its configs alone, so that it can be refused before its weights are downloaded."""
    config = ModelConfig.read(folder)
    if (model_type := str(config.values.get("model_type"))) not in FAMILIES:
        has_experts = "expert" in str(config.values) or "moe" in model_type
        kind = "mixture-of-experts model" if has_experts else "dense model, with no experts,"
        raise CheckpointError(
            f"this is a {kind} whose model_type '{model_type}' is not supported; supported: {', '.join(FAMILIES)}"
        )
    methods = read_scheme(folder, config.values).methods
    spec = FAMILIES[model_type](config)
    for method in methods:
        if spec.routed_layers and not spec.moe.storage.accepts(method):
            raise CheckpointError(
                f"quantization '{method}' is not supported for {model_type};"
                " gpt_oss takes only mxfp4 and compressed-tensors, and no other family takes mxfp4"
            )
    return spec


def foretell_weights(folder: Path, spec: ModelSpec) -> Foretold:
    """The shapes and forms of a model's weights, from its configs alone."""
    scheme = read_scheme(folder, ModelConfig.read(folder).values)
    matrices = DescribedMatrices(scheme, spec.tied_embeddings)
    weights = spec.locate(matrices)
    return Foretold(weights, Activations.of(scheme), matrices.format_name, matrices.dense_quantization, matrices)


def open_model(folder: Path, remote: Mapping[str, RemoteShard] | None = None) -> Model:
    """Open a checkpoint, and check that it has every weight, whoever will load it, and nothing else.

    A shard is read whole only if its digest is not known yet. The weights of `remote` shards cannot be read.
    """
    spec = describe_model(folder)
    small_files = digest_small_files(folder)
    checkpoint = Checkpoint(folder, remote)
    config = ModelConfig.read(folder)
    scheme = read_scheme(folder, config.values)
    matrices = Matrices(checkpoint, scheme)
    weights = spec.locate(matrices)
    refuse_unused(spec, checkpoint)
    hints = checkpoint.sampled_digest[:16], old_popularity_name(config, spec, checkpoint.sampled_digest)
    digests = small_files, checkpoint.digests()
    names = tuple(filter(None, hints))
    return Model(folder, spec, weights, names, *digests, Activations.of(scheme), matrices.format_name, matrices)
