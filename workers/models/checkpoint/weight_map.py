"""Where each of a model's weights lies."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Clamp, ExpertFormat, Quantization, row_bytes
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.stored_formats import Weight


@dataclass(frozen=True)
class Projection:
    """A matrix made by stacking `weights`, and its bias, if any, made likewise."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()

    @property
    def quantization(self) -> Quantization | None:
        """That which it keeps in memory. Integer levels are kept only by routed experts."""
        [first, *others] = {weight.quantization for weight in self.weights}
        return first if first and first.floats and not others else None

    def memory_bytes(self, element_bytes: int) -> int:
        return sum(own.shape[0] * row_bytes(own.shape[1], self.quantization, element_bytes) for own in self.weights)


@dataclass(frozen=True)
class ExpertWeights:
    gate: Weight
    up: Weight
    down: Weight
    biases: tuple[Weight, ...] = ()  # of those three
    clamp: Clamp | None = None

    @property
    def matrices(self) -> tuple[Weight, Weight, Weight]:
        return self.gate, self.up, self.down

    @property
    def extents(self) -> list[Extent]:
        return list(dict.fromkeys(extent for weight in (*self.matrices, *self.biases) for extent in weight.extents))

    @property
    def format(self) -> ExpertFormat:
        """Plain, unless all three matrices are in a form that kernels take."""
        gate, up, down = (weight.quantization for weight in self.matrices)
        gated, down = (gate, down) if gate and gate == up and down else (None, None)
        return ExpertFormat(self.down.shape[0], self.down.shape[1], gated, down, self.clamp, bool(self.biases))


class GroupedWeights(NamedTuple):
    qkv: Projection
    output: Projection
    norms: tuple[Extent, ...]  # of queries and keys, if any
    sinks: Extent | None

    @property
    def projections(self) -> list[Projection]:
        return [self.qkv, self.output]


class LatentWeights(NamedTuple):
    query_down: tuple[Projection, Extent] | None  # with its norm
    plain_queries: Projection
    rotary_queries: Projection
    latent: Projection
    latent_norm: Extent
    expansion: Weight  # from a latent to each head's plain key and its value
    output: Projection

    @property
    def projections(self) -> list[Projection]:
        down = [self.query_down[0]] if self.query_down else []
        return [*down, self.plain_queries, self.rotary_queries, self.latent, self.output]


@dataclass(frozen=True)
class RoutedWeights:
    norm: Extent  # that its rows have come through
    gate: Projection
    merit_bias: Extent | None
    experts: tuple[ExpertWeights, ...]

    def __post_init__(self) -> None:
        for expert in self.experts:
            if expert.format != self.expert_format:
                raise CheckpointError(f"{expert.extents[0].name} is quantized unlike the other experts of its layer")

    @cached_property
    def expert_format(self) -> ExpertFormat:
        return self.experts[0].format


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Extent
    attention: GroupedWeights | LatentWeights
    expert_norm: Extent
    routed: RoutedWeights | None
    shared: ExpertWeights | None
    shared_gate: Projection | None

    def dense_bytes(self, element_bytes: int) -> int:
        projections = [*self.attention.projections, *([self.routed.gate] if self.routed else [])]
        size_bytes = sum(projection.memory_bytes(element_bytes) for projection in projections)
        if isinstance(self.attention, LatentWeights):
            size_bytes += self.attention.expansion.elements * element_bytes
        return size_bytes + (sum(self.shared.format.part_bytes(element_bytes)) if self.shared else 0)


@dataclass(frozen=True)
class ModelWeights:
    embedding: Extent
    stack: tuple[LayerWeights, ...]
    final_norm: Extent
    head: Weight  # equal to `embedding` when they are tied

    @cached_property
    def moe_layers(self) -> list[RoutedWeights]:
        """As `ModelSpec.moe_layer_count` counts them."""
        return [layer.routed for layer in self.stack if layer.routed]

    def dense_bytes(self, element_bytes: int) -> int:
        """The memory of the matrices that are not routed experts."""
        tables = sum(Projection((table,)).memory_bytes(element_bytes) for table in {self.embedding, self.head})
        return tables + sum(layer.dense_bytes(element_bytes) for layer in self.stack)
