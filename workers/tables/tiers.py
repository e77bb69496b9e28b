"""One table's memory in one tier: whole sections if the budget has room for them, and otherwise a cache of rows."""

import contextlib
import mmap
import threading
from collections.abc import Collection
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.workers.kernels.memory import CPU, HUGE_PAGE_BYTES, allocate, upload
from moesaic.workers.models.checkpoint.read_tensors import read_rows
from moesaic.workers.models.services.tables_interface import TableWeights
from moesaic.workers.tables.row_index import SLOT_BYTES, WAYS, RowIndex, Rows

Taken: TypeAlias = tuple[NDArray[np.bool_], Tensor]  # whether a tier holds each row, and a copy of those that it does

_MAP_NORESERVE = 0x4000


class RowCache:
    """The rows that were used most, and most lately. Any thread may call it."""

    def __init__(self, sets: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.sets = sets
        self._index = RowIndex(sets)
        self._memory = allocate((sets * WAYS, width), dtype, device)
        self._lock = threading.Lock()

    @staticmethod
    def sets_within(budget_bytes: int, row_bytes: int) -> int:
        return budget_bytes // (WAYS * (row_bytes + SLOT_BYTES))

    @property
    def resident_bytes(self) -> int:
        return self._index.filled_slots * self._memory[0].nbytes

    def take(self, rows: Rows) -> Taken:
        with self._lock:
            is_held, slots = self._index.find(rows)
            return is_held, self._memory.index_select(0, upload(slots, self._memory.device))

    def offer(self, rows: Rows, values: Tensor) -> None:
        """Admit some of these rows, which have just come from a lower tier."""
        with self._lock:
            places, slots = self._index.admit(rows)
            admitted = values.index_select(0, upload(places, values.device))
            self._memory.index_copy_(0, upload(slots, values.device), admitted)


class HeldSections:
    """Whole sections of a table. One thread may change which, while any others take rows.

    On the host it maps room for the whole table, and only the sections that it holds have pages. So they never move,
    and a change takes no memory beyond the larger of the two shares. On a GPU, a change loads all of them again.
    """

    def __init__(self, weights: TableWeights, dtype: torch.dtype, device: torch.device) -> None:
        self._weights = weights
        self._spec = spec = weights.spec
        self._row_bytes = spec.width * dtype.itemsize
        self._starts = np.full(spec.sections, -1, np.intp)  # each section's first row in the memory
        self._memory = torch.empty(0, spec.width, dtype=dtype, device=device)
        self._mapping = None
        if device == CPU:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            self._mapping = mmap.mmap(-1, spec.rows * self._row_bytes, flags)
            with contextlib.suppress(OSError):  # or a section's ends would take whole huge pages
                self._mapping.madvise(mmap.MADV_NOHUGEPAGE)
            self._memory = torch.frombuffer(self._mapping, dtype=dtype).view(spec.rows, spec.width)
        self._lock = threading.Lock()

    @property
    def resident_bytes(self) -> int:
        return sum(len(self._spec.rows_of(section)) for section in self._held()) * self._row_bytes

    def take(self, rows: Rows) -> Taken:
        sections, offsets = np.divmod(rows, self._spec.section_rows)
        with self._lock:
            starts = self._starts[sections]
            is_held = starts >= 0
            return is_held, self._memory.index_select(0, upload((starts + offsets)[is_held], self._memory.device))

    def offer(self, rows: Rows, values: Tensor) -> None:
        """It keeps no row of another section."""

    def drop_others(self, sections: Collection[int]) -> None:
        held = self._held()
        if not self._mapping and held != set(sections):
            with self._lock:
                self._starts[:] = -1
                self._memory = self._memory.new_empty(0, self._spec.width)
        for section in self._held().difference(sections):
            with self._lock:
                self._starts[section] = -1
            self._advise(mmap.MADV_DONTNEED, section, mmap.PAGESIZE)

    def load(self, sections: Collection[int]) -> None:
        """Read those of these sections that are missing. Call `drop_others` with the same sections first."""
        missing = sorted(set(sections) - self._held())
        if missing and not self._mapping:
            count = sum(len(self._spec.rows_of(own)) for own in missing)
            self._memory = self._memory.new_empty(count, self._spec.width)
        for place, section in enumerate(missing):
            rows = self._spec.rows_of(section)
            start = rows.start if self._mapping else place * self._spec.section_rows
            with contextlib.suppress(OSError):  # not every kernel has them
                self._advise(mmap.MADV_HUGEPAGE, section, HUGE_PAGE_BYTES)
            read_rows(self._weights.extents, rows.start, self._memory[start : start + len(rows)])
            self._starts[section] = start

    def _held(self) -> set[int]:
        return set(np.flatnonzero(self._starts >= 0).tolist())

    def _advise(self, advice: int, section: int, page_bytes: int) -> None:
        """Call `madvise` for the pages that lie wholly within the section."""
        rows = self._spec.rows_of(section)
        address = self._memory.data_ptr()
        start = rows.start * self._row_bytes
        start += -(address + start) % page_bytes
        end = rows.stop * self._row_bytes
        end -= (address + end) % page_bytes
        if self._mapping and start < end:
            self._mapping.madvise(advice, start, end - start)
