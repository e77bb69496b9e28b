"""Reading a layer's weights onto a kernel set's device."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.kernels.interface import ExpertTable, Kernels, Matrix, Quantized
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.kernels.transposed.reference import Transposed
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.read_tensors import read_expert, read_order, read_tensor
from moesaic.workers.models.checkpoint.stored_formats import Weight
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights, Projection, TransposedProjection
from moesaic.workers.models.layers.rope import Rope
from moesaic.workers.models.services.resident_table import ResidentTable
from moesaic.workers.models.services.tables_interface import Table, TableWeights

Packed = TypeVar("Packed", Matrix, ExpertTable)


class Keep(Protocol):
    """Gives the weights that `pack` reads and packs their place in memory. It may call `pack` again at any time."""

    def __call__(self, pack: Callable[[], Packed]) -> Packed: ...


class StreamedLayers(Protocol):
    """The layers whose matrices are in memory only around the time that they run."""

    def __contains__(self, layer: int) -> bool: ...

    def loading(self, layer: int, loader: "Loader") -> AbstractContextManager["Loader"]:
        """Gives the loader for one of them. They must be loaded in order."""

    def enter(self, layer: int, keeps_previous: bool) -> None:
        """Wait until the layer can run. Earlier layers then no longer can, unless the last of them is kept."""


def _keep_for_good(pack: Callable[[], Packed]) -> Packed:
    return pack()


class Loader:
    """Loads weights for one kernel set, and holds the constant tables that all layers share."""

    def __init__(
        self, kernels: Kernels, max_positions: int = 0, memory_tables: Mapping[str, Table] | None = None
    ) -> None:
        """`memory_tables` are those that were opened elsewhere, by name. Any other is loaded whole."""
        self.memory_tables = dict(memory_tables or {})
        self.kernels = kernels
        self.keep: Keep = _keep_for_good
        self._max_positions = max_positions
        self._rotations: dict[Rope, Tensor] = {}
        self._sole_routings: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # never freed: recordings use them

    def keeping(self, keep: Keep) -> Self:
        """A loader that shares this one's tables."""
        twin = copy.copy(self)
        twin.keep = keep
        return twin

    def matrix(self, projection: Projection, heads: int = 1) -> Matrix:
        """With several heads, the projection has one weight, whose rows are those of each head in turn."""
        return Matrix.stack([self.keep(partial(self._pack, part, form, heads)) for part, form in projection.parts])

    def transposed(self, projection: TransposedProjection) -> Callable[[Tensor], Tensor]:
        """The function that multiplies each head's part of some rows by that head's matrix, and gives rows."""
        weight, form = projection.weight, projection.stored_form
        if not form:
            matrix = self.matrix(Projection((weight,)), weight.heads)
            return lambda rows: self.kernels.linear(rows, matrix, True)
        operations = self.kernels.extension(Transposed)
        stored = weight.as_stored

        def pack() -> Matrix:
            words = read_tensor(stored, self.kernels.dtype, form)
            return operations.pack(words, weight.heads, Quantized(stored.shape[1], form), read_order(stored))

        packed = self.keep(pack)
        return lambda rows: operations.linear(rows, packed)

    def vector(self, extent: Extent) -> Tensor:
        return read_tensor(extent, torch.float32).to(self.kernels.device, copy=True)

    def integers(self, extent: Extent) -> Tensor:
        """A tensor of indices as int32, on the device."""
        return read_tensor(extent, torch.int32).to(self.kernels.device, copy=True)

    def values(self, weight: Weight) -> Tensor:
        """A weight's values on the host, in the model's dtype."""
        return read_tensor(weight, self.kernels.dtype)

    def table(self, weights: TableWeights) -> Table:
        if weights.spec.name not in self.memory_tables:
            self.memory_tables[weights.spec.name] = ResidentTable(weights, self.kernels)
        return self.memory_tables[weights.spec.name]

    def rotations(self, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = rope.table(self._max_positions).to(self.kernels.device)
        return self._rotations[rope]

    def sole_expert(self, weights: ExpertWeights) -> ExpertTable:
        """A table of experts that has only this one."""
        return self.keep(partial(self._pack_expert, weights))

    def sole_routing(self, tokens: int) -> list[Tensor]:
        """The ids, the order and the weights that send every token to the expert of such a table."""
        room = 1 << tokens.bit_length()
        if room not in self._sole_routings:
            order = torch.arange(room, dtype=torch.int32, device=self.kernels.device)[:, None]
            self._sole_routings[room] = torch.zeros_like(order), order, torch.ones_like(order, dtype=torch.float32)
        return [table[:tokens] for table in self._sole_routings[room]]

    def _pack(self, projection: Projection, quantization: Quantization | None, heads: int) -> Matrix:
        weights = [read_tensor(weight, self.kernels.dtype, quantization) for weight in projection.weights]
        biases = [read_tensor(bias, torch.float32) for bias in projection.biases]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        quantized = Quantized(projection.weights[0].shape[1], quantization) if quantization else None
        matrix = self.kernels.pack(weight, torch.cat(biases) if biases else None, heads, quantized)
        order = read_order(projection.weights[0])
        return matrix if order is None else replace(matrix, order=order.to(self.kernels.device))

    def _pack_expert(self, weights: ExpertWeights) -> ExpertTable:
        kernels = self.kernels
        blobs = allocate((1, kernels.expert_bytes(weights.format)), torch.uint8, kernels.device)
        kernels.pack_expert(weights.format, read_expert(weights, kernels.dtype), blobs[0])
        return ExpertTable(blobs, allocate((1,), torch.int32, kernels.device), weights.format)
