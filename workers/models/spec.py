"""A model in Moesaic's terms: its dimensions, and where each of its weights lies. A family fills these in."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.models.checkpoint import Extent
from moesaic.workers.models.compressed import Packed, Weight


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    max_positions: int
    width: int
    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    experts: int
    top_k: int
    expert_width: int
    shared_width: int  # of the expert that every token uses, or 0
    rope_theta: float
    norm_eps: float
    attention_scale: float
    attention_bias: bool
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    tied_embeddings: bool

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise CheckpointError(f"config.json routes each token to {self.top_k} of {self.experts} experts")
        if self.query_heads % self.kv_heads:
            raise CheckpointError(f"config.json's {self.query_heads} heads cannot share {self.kv_heads} KV heads")
        if self.head_dim % 2 or self.head_dim > 256:
            raise CheckpointError(f"heads of width {self.head_dim} are not supported: only even widths up to 256")


@dataclass(frozen=True)
class Projection:
    """A matrix made by stacking `weights`, and its bias, if any, made likewise."""

    weights: tuple[Weight, ...]
    biases: tuple[Extent, ...] = ()


class ExpertWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight

    @property
    def extents(self) -> list[Extent]:
        return [extent for weight in self for extent in weight.extents]

    @property
    def format(self) -> ExpertFormat:
        gate, up, down = (weight.quantization if isinstance(weight, Packed) else None for weight in self)
        if gate != up or bool(gate) != bool(down):
            raise CheckpointError(f"{self.extents[0].name} is quantized unlike the other matrices of its expert")
        return ExpertFormat(self.down.shape[0], self.down.shape[1], gate, down)


class SharedWeights(NamedTuple):
    gated: Projection  # the gate's rows, then up's
    down: Weight


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Extent
    qkv: Projection
    attention_output: Projection
    expert_norm: Extent
    gate: Projection
    experts: tuple[ExpertWeights, ...]
    shared: SharedWeights | None

    def __post_init__(self) -> None:
        for expert in self.experts:
            if expert.format != self.expert_format:
                raise CheckpointError(f"{expert.extents[0].name} is quantized unlike the other experts of its layer")

    @cached_property
    def expert_format(self) -> ExpertFormat:
        return self.experts[0].format


@dataclass(frozen=True)
class ModelWeights:
    embedding: Extent
    layers: tuple[LayerWeights, ...]
    final_norm: Extent
    head: Weight  # equal to `embedding` when they are tied

    @property
    def dense_elements(self) -> int:
        """The size of the matrices that are not routed experts."""
        projections = [p for layer in self.layers for p in (layer.qkv, layer.attention_output, layer.gate)]
        extents = {self.embedding, self.head, *(extent for p in projections for extent in p.weights)}
        shared = sum(3 * layer.shared.down.elements for layer in self.layers if layer.shared)
        return shared + sum(extent.elements for extent in extents)
