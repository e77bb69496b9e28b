"""The weights that kernels take as one unit, and where their parts lie in a checkpoint."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from moesaic.workers.kernels.formats import SILU, Activation, ExpertFormat, Quantization, common_form, matrix_bytes
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.stored_formats import TransposedHeads, Weight, shuffled_source


@dataclass(frozen=True)
class Projection:
    """A matrix made by stacking `weights`, and its bias, if any, made likewise."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()

    @cached_property
    def parts(self) -> list[tuple["Projection", Quantization | None]]:
        """The runs of its matrices that kernels multiply as one, each with the form that it has in memory.

        Integers, and matrices that differ in form, have the bits of a plain matrix with their dequantized weights.
        A matrix with shuffled columns is a run by itself.
        """
        common = common_form(weight.quantization for weight in self.weights)
        if common and common.floats:
            return [(self, common)]
        parts = []
        start = 0
        for (form, _), run in groupby((_as_rounded(own.quantization), shuffled_source(own)) for own in self.weights):
            stop = start + len(list(run))
            parts.append((Projection(self.weights[start:stop], self.biases[start:stop]), form))
            start = stop
        return parts

    def memory_bytes(self, element_bytes: int) -> int:
        size_bytes = 0
        for part, form in self.parts:
            inputs = part.weights[0].shape[1]
            size_bytes += matrix_bytes(sum(own.shape[0] for own in part.weights), inputs, form, element_bytes)
            size_bytes += 4 * inputs if shuffled_source(part.weights[0]) else 0
        return size_bytes


@dataclass(frozen=True)
class TransposedProjection:
    """A matrix for each head, which the checkpoint stores transposed."""

    weight: TransposedHeads

    @property
    def stored_form(self) -> Quantization | None:
        """The form in which it is kept untransposed, because only that way can it stay packed. Otherwise None."""
        form = None if self.weight.quantization else self.weight.source.quantization
        return form and form._replace(shared=False)

    def memory_bytes(self, element_bytes: int) -> int:
        if not self.stored_form:
            return Projection((self.weight,)).memory_bytes(element_bytes)
        outputs, inputs = self.weight.as_stored.shape
        order_bytes = 4 * inputs if shuffled_source(self.weight.source) else 0
        return matrix_bytes(outputs, inputs, self.stored_form, element_bytes) + order_bytes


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

    @cached_property
    def format(self) -> ExpertFormat:
        """Gate and up are one matrix to the kernels, so they are widened unless they are quantized alike."""
        gated = common_form(weight.quantization for weight in self.matrices[:-1])
        shuffled = {bool(shuffled_source(weight)) for weight in self.matrices[:-1]}
        gated = gated if len(shuffled) == 1 else None
        if gated and shuffled_source(self.down):  # their rows are put in the order of its columns
            gated = gated._replace(shared=False)
        down = self.down.quantization
        if not (gated and down):
            gated, down = _as_rounded(gated), _as_rounded(down)
        width, inner = self.down.shape
        ordered = bool(gated) and any(shuffled)
        return ExpertFormat(width, inner, gated, down, self.activation, bool(self.biases), ordered)


def _as_rounded(form: Quantization | None) -> Quantization | None:
    """The form with `Quantization.rounded` set. NVFP4 stays as it is, since its own kernel is faster."""
    return form and form._replace(rounded=not form.has_factor)
