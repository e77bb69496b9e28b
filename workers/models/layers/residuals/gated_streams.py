"""Qwen4's residual rule: several streams, which each part reads and writes through gates that depend on the token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.layer import FeedForwardRows
from moesaic.workers.models.layers.norm import Norm

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.gated_streams.reference import GatedOperations
    from moesaic.workers.models.layers.loader import Loader


@dataclass(frozen=True)
class GatedStreams:
    """A part reads the mean of the normalized streams, each element times a gate from a low-rank projection of them.

    Its result is added to every stream, times a gate for that stream. `GatedOperations` has the arithmetic.
    """

    count: int
    rank: int
    eps: float

    def matrix_elements(self, width: int) -> int:
        return 2 * self.count * width * (2 * self.rank + self.count)

    def token_bytes(self, width: int) -> int:
        """The streams, and up to three results of their size."""
        return 16 * self.count * width

    def locate(self, tensors: LayerTensors) -> GatedStreamsWeights:
        modules = "attn_hyper_connection", "mlp_hyper_connection"
        return GatedStreamsWeights(*(self._locate(tensors, module, writes=True) for module in modules))

    def locate_ends(self, tensors: LayerTensors) -> FinalGates:
        return FinalGates(self._locate(tensors, "hyper_connection_mixer", writes=False))

    def locate_norm(self, tensors: LayerTensors, module: str) -> Norm:
        """One with a weight for each element of each stream."""
        return Norm(tensors.tensor(f"{module}.weight", self.count * tensors.width), offset=1)

    def _locate(self, tensors: LayerTensors, module: str, writes: bool) -> StreamGateWeights:
        elements = self.count * tensors.width
        outputs = {f"{module}.input_mix_weight_down": self.rank}
        if writes:
            outputs[f"{module}.block_inject_weight"] = self.count
        return StreamGateWeights(
            rule=self,
            norm=self.locate_norm(tensors, f"{module}.hc_norm"),
            down=tensors.projection(outputs, elements),
            up=tensors.projection({f"{module}.input_mix_weight_up": elements}, self.rank),
        )


class StreamGateWeights(NamedTuple):
    """Where the weights lie with which one part reads and writes the streams."""

    rule: GatedStreams
    norm: Norm
    down: Projection
    up: Projection

    def memory_bytes(self, element_bytes: int) -> int:
        return self.down.memory_bytes(element_bytes) + self.up.memory_bytes(element_bytes)


class GatedStreamsWeights(NamedTuple):
    """Where the gates of a layer's two parts lie."""

    mixer: StreamGateWeights
    feed_forward: StreamGateWeights

    @property
    def gate_and_expert_norms(self) -> None:
        return None

    def memory_bytes(self, element_bytes: int) -> int:
        return self.mixer.memory_bytes(element_bytes) + self.feed_forward.memory_bytes(element_bytes)

    def load(self, loader: Loader) -> _LoadedRule:
        return _LoadedRule(_Gates(self.mixer, loader), _Gates(self.feed_forward, loader))


class FinalGates(NamedTuple):
    """Where the gates lie that make the final rows. No norm follows them."""

    weights: StreamGateWeights

    def memory_bytes(self, element_bytes: int) -> int:
        return self.weights.memory_bytes(element_bytes)

    def load(self, loader: Loader) -> _Ends:
        return _Ends(_Gates(self.weights, loader))


@dataclass
class Streams:
    """A pass's streams, and the logits of the part that last read them."""

    values: Tensor  # [T, N, W]
    logits: Tensor | None = None

    def keep(self, tokens: Tensor) -> None:
        assert self.logits is not None
        self.values = self.values[tokens]
        self.logits = self.logits[tokens]


class _Gates:
    def __init__(self, weights: StreamGateWeights, loader: Loader) -> None:
        from moesaic.workers.kernels.gated_streams.reference import GatedOperations

        self._kernels = loader.kernels
        self.operations: GatedOperations = loader.kernels.extension(GatedOperations)
        self.rule = weights.rule
        self._norm = weights.norm.load(loader).view(self.rule.count, -1)
        self._down = loader.matrix(weights.down)
        self._up = loader.matrix(weights.up)

    def read(self, streams: Streams) -> Tensor:
        operations, rule = self.operations, self.rule
        normed = operations.norm_streams(streams.values, self._norm, rule.eps)
        streams.logits = self._kernels.linear(normed, self._down)
        summary = operations.summarize(streams.logits, rule.rank, rule.count)
        return operations.blend_streams(normed, self._kernels.linear(summary, self._up), rule.count)

    def write(self, streams: Streams, results: list[Tensor]) -> None:
        assert streams.logits is not None
        self.operations.add_to_streams(streams.values, streams.logits, results)


@dataclass(frozen=True)
class _Ends:
    gates: _Gates

    def open(self, zeros: Tensor, embedded: Tensor, scale: float) -> Streams:
        assert scale == 1
        return Streams(self.gates.operations.open_streams(embedded, self.gates.rule.count))

    def close(self, stream: Streams) -> Tensor:
        return self.gates.read(stream)


@dataclass(frozen=True)
class _LoadedRule:
    mixer: _Gates
    feed_forward: _Gates

    def before_mixer(self, stream: Streams) -> Tensor:
        return self.mixer.read(stream)

    def after_mixer(self, stream: Streams, result: Tensor) -> None:
        self.mixer.write(stream, [result])

    def before_feed_forward(self, stream: Streams) -> FeedForwardRows:
        rows = self.feed_forward.read(stream)
        return FeedForwardRows(rows, rows, rows)

    def after_feed_forward(self, stream: Streams, results: list[Tensor]) -> None:
        self.feed_forward.write(stream, results)
