"""The ways in which checkpoints store a layer's routed experts."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from moesaic.workers.kernels.formats import Clamp, Quantization
from moesaic.workers.models.checkpoint.find_matrix import MXFP4
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.stored_formats import Weight, pick
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights

STACKED = ("experts.gate_up_proj", "experts.down_proj")  # as transformers saves them


@dataclass(frozen=True)
class PlainExperts:
    """Experts without biases. Each has three modules of its own, or all are stacked in two tensors."""

    has_biases: ClassVar[bool] = False
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    stacks: tuple[tuple[str, str], ...] = (STACKED,)  # the names under which the two tensors may be found

    def accepts(self, quantization: Quantization) -> bool:
        return quantization != MXFP4

    def modules(self, parent: str, expert: int) -> tuple[str, ...]:
        return tuple(f"{parent}.experts.{expert}.{name}" for name in self.matrices)

    def locate(
        self, tensors: LayerTensors, parent: str, count: int, inner: int, clamp: Clamp | None
    ) -> tuple[ExpertWeights, ...]:
        """`parent` is the module within the layer that holds the experts."""
        for gate_up_name, down_name in self.stacks:
            if tensors.has_tensor(f"{parent}.{gate_up_name}"):
                gate_up = tensors.tensor(f"{parent}.{gate_up_name}", count, 2 * inner, tensors.width)
                down = tensors.tensor(f"{parent}.{down_name}", count, tensors.width, inner)
                return tuple(
                    ExpertWeights(gate_up.row(e).rows(0, inner), gate_up.row(e).rows(inner, 2 * inner), down.row(e))
                    for e in range(count)
                )
        return tuple(tensors.mlp(self.modules(parent, expert), inner) for expert in range(count))


@dataclass(frozen=True)
class InterleavedExperts:
    """Stacked experts with biases, whose gate and up rows alternate. They are in MXFP4, or else transposed."""

    has_biases: ClassVar[bool] = True

    def accepts(self, quantization: Quantization) -> bool:
        return quantization == MXFP4

    def locate(
        self, tensors: LayerTensors, parent: str, count: int, inner: int, clamp: Clamp | None
    ) -> tuple[ExpertWeights, ...]:
        gates_and_ups = _unstack(tensors, f"{parent}.{STACKED[0]}", count, 2 * inner, tensors.width, parts=2)
        downs = _unstack(tensors, f"{parent}.{STACKED[1]}", count, tensors.width, inner, parts=1)
        return tuple(
            ExpertWeights(gate, up, down, (*first_biases, *down_biases), clamp)
            for ((gate, up), first_biases), ([down], down_biases) in zip(gates_and_ups, downs, strict=True)
        )


ExpertStorage: TypeAlias = PlainExperts | InterleavedExperts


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
