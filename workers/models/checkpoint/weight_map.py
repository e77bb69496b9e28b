"""The weights that kernels take as one unit, and where their parts lie in a checkpoint."""

from dataclasses import dataclass

from moesaic.workers.kernels.formats import SILU, Activation, ExpertFormat, Quantization, row_bytes
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.stored_formats import Weight


@dataclass(frozen=True)
class Projection:
    """A matrix made by stacking `weights`, and its bias, if any, made likewise."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()

    @property
    def quantization(self) -> Quantization | None:
        """The form in which it stays quantized in memory, if any. Only experts stay in integer formats."""
        [first, *others] = {weight.quantization for weight in self.weights}
        return first if first and first.floats and not others else None

    def memory_bytes(self, element_bytes: int) -> int:
        return sum(own.shape[0] * row_bytes(own.shape[1], self.quantization, element_bytes) for own in self.weights)


@dataclass(frozen=True)
class ExpertWeights:
    """The matrices of an expert, or of a dense MLP."""

    gate: Weight | None  # None if the activation has no gate
    up: Weight
    down: Weight
    biases: tuple[Weight, ...] = ()  # of those matrices
    activation: Activation = SILU

    @property
    def matrices(self) -> tuple[Weight, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)

    @property
    def extents(self) -> list[Extent]:
        return list(dict.fromkeys(extent for weight in (*self.matrices, *self.biases) for extent in weight.extents))

    @property
    def format(self) -> ExpertFormat:
        """Plain, unless all the matrices are in a form that kernels take."""
        gate, up, down = (weight.quantization for weight in (self.gate or self.up, self.up, self.down))
        gated, down = (gate, down) if gate and gate == up and down else (None, None)
        return ExpertFormat(self.down.shape[0], self.down.shape[1], gated, down, self.activation, bool(self.biases))
