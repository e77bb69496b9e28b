"""The ways in which checkpoints store a layer's routed experts."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from moesaic.workers.kernels.formats import Activation, ExpertFormat
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.schemes import compressed_tensors
from moesaic.workers.models.checkpoint.stored_formats import Weight, pick, row_range
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights

STACKED = ("experts.gate_up_proj", "experts.down_proj")  # as transformers saves them
_STACKED_UNGATED = ("experts.up_proj", "experts.down_proj")


@dataclass(frozen=True)
class PlainExperts:
    """Experts without biases. Each has a module for each of its matrices, or all are stacked in two tensors.

    `parent` is the module within the layer that holds the experts, or "" for the layer itself.
    """

    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # experts without a gate have the last two
    stacks: tuple[tuple[str, str], ...] = (STACKED, _STACKED_UNGATED)  # the names that the two tensors may have
    # Whether the family publishes stacks of [inputs, outputs]. Then both ways load, and the shapes tell them apart.
    transposed: bool = False
    other_parents: tuple[str, ...] = ()  # under which some quantized checkpoints put the experts' modules

    def accepts(self, method: str) -> bool:
        return method != "mxfp4"

    def modules(self, parent: str, expert: int) -> tuple[str, ...]:
        return tuple(_within(parent, f"experts.{expert}.{name}") for name in self.matrices)

    def locate(
        self, tensors: LayerTensors, parent: str, count: int, width: int, inner: int, activation: Activation
    ) -> tuple[ExpertWeights, ...]:
        """`width` is that of the rows that the experts take and give."""
        for stack in self.stacks:
            first, down = (_within(parent, name) for name in stack)
            if tensors.has_tensor(first):
                return self._locate_stacked(
                    tensors, first, down, count, ExpertFormat(width, inner, activation=activation)
                )
        parent = next((own for own in self.other_parents if tensors.has_matrix(self.modules(own, 0)[-1])), parent)
        return tensors.each_expert(count, lambda own: tensors.mlp(self.modules(parent, own), width, inner, activation))

    def _locate_stacked(
        self, tensors: LayerTensors, first_name: str, down_name: str, count: int, form: ExpertFormat
    ) -> tuple[ExpertWeights, ...]:
        width, inner = form.width, form.inner
        shapes = {first_name: (form.first_outputs, width), down_name: (width, inner)}
        # At least one of a gated expert's two shapes is not square, and that one speaks for both.
        transposed = self.transposed and any(tensors.is_transposed(name, *shape) for name, shape in shapes.items())
        firsts, downs = (tensors.stack(name, count, *shape, transposed) for name, shape in shapes.items())
        return tuple(
            ExpertWeights(
                row_range(first, 0, inner) if form.activation.is_gated else None,
                row_range(first, form.first_outputs - inner, form.first_outputs),
                down,
                activation=form.activation,
            )
            for first, down in zip(firsts, downs, strict=True)
        )


@dataclass(frozen=True)
class InterleavedExperts:
    """Stacked experts with biases, whose gate and up rows alternate. They are in MXFP4, or else transposed.

    In compressed-tensors, each of their matrices is a module of its own.
    """

    def accepts(self, method: str) -> bool:
        return method in ("mxfp4", compressed_tensors.METHOD)

    def modules(self, parent: str, expert: int) -> tuple[str, ...]:
        return PlainExperts().modules(parent, expert)

    def locate(
        self, tensors: LayerTensors, parent: str, count: int, width: int, inner: int, activation: Activation
    ) -> tuple[ExpertWeights, ...]:
        def separate(expert: int) -> ExpertWeights:
            modules = self.modules(parent, expert)
            lengths = zip(modules, (inner, inner, width), strict=True)
            weights = tensors.mlp(modules, width, inner, activation)
            return replace(weights, biases=tuple(tensors.tensor(f"{own}.bias", length) for own, length in lengths))

        if not any(tensors.has_tensor(f"{parent}.{STACKED[0]}{end}") for end in ("", "_blocks", "_bias")):
            return tensors.each_expert(count, separate)
        gates_and_ups = _unstack(tensors, f"{parent}.{STACKED[0]}", count, 2 * inner, width, parts=2)
        downs = _unstack(tensors, f"{parent}.{STACKED[1]}", count, width, inner, parts=1)
        return tuple(
            ExpertWeights(gate, up, down, (*first_biases, *down_biases), activation)
            for ((gate, up), first_biases), ([down], down_biases) in zip(gates_and_ups, downs, strict=True)
        )


ExpertStorage: TypeAlias = PlainExperts | InterleavedExperts


def _within(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _unstack(
    tensors: LayerTensors, name: str, count: int, outputs: int, inputs: int, parts: int
) -> list[tuple[list[Weight], list[Weight]]]:
    """For each expert, the matrices and the biases of the parts whose rows alternate in the stack."""
    is_plain = not tensors.has_tensor(f"{name}_blocks")
    biases = tensors.tensor(f"{name}_bias", count, outputs)
    if is_plain:
        matrices: list[Weight] = list(map(tensors.tensor(name, count, inputs, outputs).row, range(count)))
    else:
        matrices = tensors.mxfp4_stack(name, count, outputs, inputs)
    rows_of_parts = [range(first, outputs, parts) for first in range(parts)]
    return [
        (
            [pick(matrix, rows, transposed=is_plain) for rows in rows_of_parts],
            [pick(biases.row(expert), rows) for rows in rows_of_parts],
        )
        for expert, matrix in enumerate(matrices)
    ]
