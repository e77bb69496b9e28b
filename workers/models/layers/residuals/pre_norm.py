"""The usual residual rule: `x += scale * part(rms_norm(x))`, for the mixer and then for the feed-forward part."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.layers.layer import FeedForwardRows
from moesaic.workers.models.layers.norm import Norm

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Kernels
    from moesaic.workers.models.layers.loader import Loader


@dataclass(frozen=True)
class PreNorm:
    """A residual rule with one norm before each part."""

    eps: float
    scale: float = 1.0
    weight_offset: float = 0.0  # 1 if the norms' weights are stored around 0
    modules: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")  # one for each part that a layer has
    final_module: str = "norm"

    def matrix_elements(self, width: int) -> int:
        return 0

    def token_bytes(self, width: int) -> int:
        return 0

    def locate(self, tensors: LayerTensors) -> PreNormWeights:
        return PreNormWeights(self, tuple(self.locate_norm(tensors, module) for module in self.modules))

    def locate_ends(self, tensors: LayerTensors) -> FinalNorm:
        return FinalNorm(self.locate_norm(tensors, self.final_module), self.eps)

    def locate_norm(self, tensors: LayerTensors, module: str) -> Norm:
        return Norm(tensors.tensor(f"{module}.weight", tensors.width), self.weight_offset)


@dataclass(frozen=True)
class PreNormWeights:
    """Where a layer's norms lie."""

    rule: PreNorm
    norms: tuple[Norm, ...]

    @property
    def gate_and_expert_norms(self) -> tuple[Norm, Norm]:
        return self.norms[-1], self.norms[-1]

    def memory_bytes(self, element_bytes: int) -> int:
        return 0

    def load(self, loader: Loader) -> _LoadedPreNorm:
        return _LoadedPreNorm(self.rule, [norm.load(loader) for norm in self.norms])


@dataclass(frozen=True)
class FinalNorm:
    """Where the norm after the last layer lies."""

    norm: Norm
    eps: float

    def memory_bytes(self, element_bytes: int) -> int:
        return 0

    def load(self, loader: Loader) -> _Ends:
        return _Ends(loader.kernels, self.norm.load(loader), self.eps)


class ResidualStream:
    """A single residual stream. A result is added lazily, since one kernel both adds it and takes the next norm."""

    def __init__(self, kernels: Kernels, zeros: Tensor, embedded: Tensor, scale: float) -> None:
        self.residual = zeros
        self._kernels = kernels
        self._pending: tuple[Tensor, float] | None = embedded, scale

    def add(self, result: Tensor, scale: float) -> None:
        """Queue `result * scale` for the stream. `normalized` must be called before the next `add`."""
        self._pending = result, scale

    def normalized(self, weight: Tensor, eps: float) -> Tensor:
        result, scale = self._pending or (self.residual, 0.0)
        self._pending = None
        return self._kernels.add_norm(self.residual, result, scale, weight, eps)

    def add_to(self, tokens: Tensor, rows: Tensor) -> None:
        """Add a row to each of these tokens, which are all different. The others keep their bits."""
        self.residual[tokens] += rows

    def keep(self, tokens: Tensor) -> None:
        self.residual = self.residual[tokens]


@dataclass(frozen=True)
class _Ends:
    kernels: Kernels
    weight: Tensor
    eps: float

    def open(self, zeros: Tensor, embedded: Tensor, scale: float) -> ResidualStream:
        return ResidualStream(self.kernels, zeros, embedded, scale)

    def close(self, stream: ResidualStream) -> Tensor:
        return stream.normalized(self.weight, self.eps)


@dataclass(frozen=True)
class _LoadedPreNorm:
    rule: PreNorm
    weights: list[Tensor]

    def before_mixer(self, stream: ResidualStream) -> Tensor:
        return stream.normalized(self.weights[0], self.rule.eps)

    def after_mixer(self, stream: ResidualStream, result: Tensor) -> None:
        stream.add(result, self.rule.scale)

    def before_feed_forward(self, stream: ResidualStream) -> FeedForwardRows:
        rows = stream.normalized(self.weights[-1], self.rule.eps)
        return FeedForwardRows(rows, rows, rows)

    def after_feed_forward(self, stream: ResidualStream, results: list[Tensor]) -> None:
        for result in results[:-1]:
            stream.add(result, self.rule.scale)
            stream.normalized(self.weights[-1], self.rule.eps)  # only for its addition
        stream.add(results[-1], self.rule.scale)
