"""The store for experts that all fit in memory."""

import contextlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.process.silence import note_progress
from moesaic.workers.experts.store.eviction import ExpertKey
from moesaic.workers.experts.store.loader import MAX_READERS, Loader, reader_bytes
from moesaic.workers.experts.store.tier import Budget, LayerMemory
from moesaic.workers.kernels.interface import LATER, ExpertTable, Kernels
from moesaic.workers.kernels.memory import allocate, upload
from moesaic.workers.kernels.streams import SideStream
from moesaic.workers.models.model import Model


class _Layer(NamedTuple):
    table: ExpertTable
    slots: dict[int, int]  # by expert
    is_missing: NDArray[np.bool_] | None  # by expert id, with a last entry for -1; None if the layer has every expert


def _in_order(experts: list[int]) -> dict[int, int]:
    return {expert: slot for slot, expert in enumerate(experts)}


class ResidentExperts:
    """A store that keeps all its experts in memory. A layer's memory is replaced whole when its experts change."""

    def __init__(self, model: Model, kernels: Kernels, budget: Budget, memories: Sequence[LayerMemory] = ()) -> None:
        """It begins with what `memories` hold, or empty."""
        self.budget = budget
        self.model = model
        self.kernels = kernels
        self.reader_bytes = reader_bytes(model)
        self._weights = model.weights.moe_layers
        self.expert_sizes = [kernels.expert_bytes(layer.expert_format) for layer in self._weights]
        self._stream = SideStream(kernels.device)  # for copies, so that calls do not queue behind them
        self._spare_slots: tuple[Loader, Tensor] | None = None  # for experts that it does not hold
        memories = memories or [self._new_memory(layer, [], 0) for layer in range(len(self._weights))]
        self._layers = [self._layer_in(layer, memory) for layer, memory in enumerate(memories)]

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        table, slots, is_missing = self._layers[layer]
        if is_missing is None:
            return self.kernels.experts(rows, expert_ids, table, out)
        ids = expert_ids.cpu().numpy()
        is_unheld = is_missing[ids]
        if not is_unheld.any():
            return self.kernels.experts(rows, expert_ids, table, out)
        if slots:
            self.kernels.experts(rows, expert_ids, table, out)
        self._run_unheld(layer, np.unique(ids[is_unheld]).tolist(), rows, expert_ids, out)
        return len(np.unique(ids[ids >= 0]))

    @property
    def tables(self) -> list[ExpertTable]:
        return [layer.table for layer in self._layers]

    @property
    def taken_bytes(self) -> int:
        """What it has allocated of the memory that kernels compute in, empty slots included."""
        return sum(layer.table.blobs.nbytes for layer in self._layers)

    def resize(self, counts: Sequence[int], keys: Collection[ExpertKey]) -> list[LayerMemory]:
        """Give each layer that many slots, without reading anything. Experts in `keys` stay if there is room."""
        for layer in self._shrinking_first(counts):
            if counts[layer] != len(self._layers[layer].table.blobs):
                kept = [expert for expert in self._layers[layer].slots if (layer, expert) in keys][: counts[layer]]
                self._layers[layer] = self._layer_in(layer, self._copy_layer(layer, kept, counts[layer]))
        return [LayerMemory(table.blobs, slots) for table, slots, _ in self._layers]

    def measure(self) -> dict[str, TierStatus]:
        size_bytes = sum(len(slots) * table.blobs.shape[1] for table, slots, _ in self._layers)
        status = TierStatus(budget_bytes=self.budget.size_bytes or size_bytes, resident_bytes=size_bytes)
        return {self.budget.name: status}

    def forget_calls(self) -> None:
        """It keeps no record of calls."""

    def close(self) -> None:
        self._spare_slots = None

    def hold(self, keys: Collection[ExpertKey], readers: int = 1) -> None:
        """Load these experts, and drop the others. One reader leaves the cores to the calls that go on meanwhile."""
        by_layer: list[list[int]] = [[] for _ in self._layers]
        for layer, expert in sorted(keys):
            by_layer[layer].append(expert)
        # Read through the page cache, which makes the next start quick.
        with contextlib.closing(Loader(self.model, self.kernels, readers, self.reader_bytes, direct=False)) as loader:
            for layer in self._shrinking_first([len(experts) for experts in by_layer]):
                self._load_layer(layer, by_layer[layer], loader)
        self._spare_slots = None

    def _load_layer(self, layer: int, experts: list[int], loader: Loader) -> None:
        old = self._layers[layer]
        if experts == sorted(old.slots) and len(experts) == len(old.table.blobs):
            return
        new = self._copy_layer(layer, experts, len(experts))
        loads = [
            loader.submit((layer, expert), [new.blobs[slot]])
            for expert, slot in new.slots.items()
            if expert not in old.slots
        ]
        for load in loads:
            load.result()
            note_progress()
        self._layers[layer] = self._layer_in(layer, new)

    def _shrinking_first(self, counts: Sequence[int]) -> list[int]:
        """The layers, with those that free memory before those that take more."""
        return sorted(range(len(counts)), key=lambda layer: counts[layer] > len(self._layers[layer].table.blobs))

    def _copy_layer(self, layer: int, experts: list[int], count: int) -> LayerMemory:
        """New memory of `count` slots for these experts, filled with those that the layer has."""
        old = self._layers[layer]
        new = self._new_memory(layer, experts, count)
        self._stream.follow_compute()  # which zeroes the new memory
        with self._stream.current():
            for expert in new.slots.keys() & old.slots.keys():
                new.blobs[new.slots[expert]].copy_(old.table.blobs[old.slots[expert]])
                note_progress()
        self._stream.finish()
        return new

    def _new_memory(self, layer: int, experts: list[int], count: int) -> LayerMemory:
        blobs = allocate((count, self.expert_sizes[layer]), torch.uint8, self.kernels.device)
        return LayerMemory(blobs, _in_order(experts))

    def _layer_in(self, layer: int, memory: LayerMemory) -> _Layer:
        is_missing = np.ones(self.model.spec.experts + 1, np.bool_)
        is_missing[[*memory.slots, -1]] = False
        return _Layer(self._table(layer, memory), memory.slots, is_missing if is_missing.any() else None)

    def _table(self, layer: int, memory: LayerMemory) -> ExpertTable:
        slots = np.full(self.model.spec.experts, LATER, np.int32)
        slots[list(memory.slots)] = list(memory.slots.values())
        on_device = upload(slots, self.kernels.device).clone()
        return ExpertTable(memory.blobs, on_device, self._weights[layer].expert_format)

    def _run_unheld(self, layer: int, experts: list[int], rows: Tensor, expert_ids: Tensor, out: Tensor) -> None:
        """Run experts that belong to another worker. They are loaded into a few spare slots, and are not kept."""
        self._spare_slots = self._spare_slots or self._new_spare_slots()
        loader, memory = self._spare_slots
        blobs = memory.view(-1)[: len(memory) * self.expert_sizes[layer]].view(len(memory), -1)
        for start in range(0, len(experts), len(blobs)):
            group = experts[start : start + len(blobs)]
            self.kernels.rest()
            loads = [loader.submit((layer, expert), [blobs[slot]]) for slot, expert in enumerate(group)]
            for error in [load.exception() for load in loads]:  # every load must end before the slots are reused
                if error:
                    raise error
            self.kernels.experts(rows, expert_ids, self._table(layer, LayerMemory(blobs, _in_order(group))), out)

    def _new_spare_slots(self) -> tuple[Loader, Tensor]:
        """As many slots and readers as the budget has room for, and at least one."""
        size = max(self.expert_sizes)
        count = MAX_READERS
        if self.budget.size_bytes is not None:
            count = min(max((self.budget.size_bytes - self.taken_bytes) // (size + self.reader_bytes), 1), count)
        memory = allocate((count, size), torch.uint8, self.kernels.device)
        return Loader(self.model, self.kernels, count, self.reader_bytes, direct=False), memory
