"""A worker's rows of all memory tables, in tiers."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.services.tables_interface import TableWeights
from moesaic.workers.tables.disk import Arriving, DiskRows
from moesaic.workers.tables.row_index import Rows
from moesaic.workers.tables.tiers import HeldSections, RowCache

Section = tuple[int, int]  # a table's index, and a section's within it


class RowBudget(NamedTuple):
    """The memory that a worker's tables may take in one tier."""

    name: str  # "hbm" or "dram"
    device: torch.device
    size_bytes: int | None  # None means whatever they need


@dataclass
class _Tier:
    device: torch.device
    status: TierStatus = field(default_factory=TierStatus)
    tables: dict[int, HeldSections | RowCache] = field(default_factory=dict)  # those that have any memory here


class RowStore:
    """Gives any row of any table: from the first tier that has it, or from the checkpoint.

    A tier with room for all the sections that the worker holds has just those, and the tiers below it stay empty. A
    smaller one is a cache, of which each table gets its proportion. Any thread may `start`, even during a `hold`.
    """

    def __init__(self, tables: Sequence[TableWeights], dtype: torch.dtype) -> None:
        self.held: frozenset[Section] = frozenset()
        self._tables = tables
        self._dtype = dtype
        self._tiers: dict[str, _Tier] = {}  # the fastest first
        self._disk = DiskRows(tables, dtype)
        self._disk_status = TierStatus()
        self._holds_all = False

    def bytes_of(self, sections: Collection[Section]) -> int:
        specs = [table.spec for table in self._tables]
        elements = sum(len(specs[table].rows_of(section)) * specs[table].width for table, section in sections)
        return elements * self._dtype.itemsize

    def hold(self, sections: Collection[Section], budgets: Sequence[RowBudget]) -> None:
        """Returns once any whole sections are loaded. It frees memory before it takes any, so it keeps both budgets."""
        shares = [{section for own, section in sections if own == table} for table in range(len(self._tables))]
        all_bytes = self.bytes_of(sections)
        self._holds_all = False
        for name, device, size_bytes in budgets:
            tier = self._tiers.setdefault(name, _Tier(device))
            tier.status.budget_bytes = 0 if self._holds_all else all_bytes if size_bytes is None else size_bytes
            if tier.status.budget_bytes >= all_bytes and not self._holds_all:
                self._hold_whole(tier, shares)
                self._holds_all = True
            else:
                self._cache(tier, shares, all_bytes)
        self.held = frozenset(sections)

    def start(self, table: int, rows: Rows) -> Arriving:
        """Begin to fetch rows. They arrive on the device of the first tier that has this table, or else on the host."""
        return self._start(table, rows, list(self._tiers.values()))

    def measure(self) -> dict[str, TierStatus]:
        statuses = {}
        for name, tier in list(self._tiers.items()):
            if tier.status.budget_bytes:
                statuses[name] = TierStatus(resident_bytes=sum(own.resident_bytes for own in tier.tables.values()))
                statuses[name].MergeFrom(tier.status)
        return statuses if self._holds_all else statuses | {"ssd": self._disk_status}

    def _hold_whole(self, tier: _Tier, shares: list[set[int]]) -> None:
        tables = {table: own for table, own in tier.tables.items() if isinstance(own, HeldSections)}
        for table, weights in enumerate(self._tables):
            if table not in tables:
                tables[table] = HeldSections(weights, self._dtype, tier.device)
            tables[table].drop_others(shares[table])
        tier.tables = dict(tables)
        for table, own in tables.items():
            own.load(shares[table])

    def _cache(self, tier: _Tier, shares: list[set[int]], all_bytes: int) -> None:
        """Give each table a cache in the tier. One that it has already keeps its rows, unless its size changes."""
        sets = []
        for table, weights in enumerate(self._tables):
            own_bytes = self.bytes_of([(table, section) for section in shares[table]])
            budget_bytes = tier.status.budget_bytes * own_bytes // max(all_bytes, 1)
            sets.append(RowCache.sets_within(budget_bytes, weights.spec.width * self._dtype.itemsize))
        tier.tables = {
            table: own for table, own in tier.tables.items() if isinstance(own, RowCache) and own.sets == sets[table]
        }
        for table, weights in enumerate(self._tables):
            if sets[table] and table not in tier.tables:
                tier.tables = tier.tables | {table: RowCache(sets[table], weights.spec.width, self._dtype, tier.device)}

    def _start(self, table: int, rows: Rows, tiers: list[_Tier]) -> Arriving:
        if not tiers:
            return self._start_reading(table, rows)
        tier, *lower = tiers
        if not (memory := tier.tables.get(table)):
            return self._start(table, rows, lower)
        is_held, held = memory.take(rows)
        tier.status.hits += len(held)
        tier.status.misses += len(rows) - len(held)
        if len(held) == len(rows):
            return lambda: held
        missing = rows[~is_held]
        arriving = self._start(table, missing, lower)

        def finish() -> Tensor:
            others = arriving().to(tier.device, non_blocking=True)
            memory.offer(missing, others)
            if not len(held):
                return others
            values = held.new_empty(len(rows), held.shape[1])
            values.index_copy_(0, upload(np.flatnonzero(is_held), tier.device), held)
            return values.index_copy_(0, upload(np.flatnonzero(~is_held), tier.device), others)

        return finish

    def _start_reading(self, table: int, rows: Rows) -> Arriving:
        arriving = self._disk.start(table, rows)
        status = self._disk_status

        def finish() -> Tensor:
            started_s = time.perf_counter()
            values = arriving()
            status.stall_s += time.perf_counter() - started_s
            status.hits += len(rows)
            status.read_bytes += len(rows) * self._tables[table].stored_row_bytes
            return values

        return finish
