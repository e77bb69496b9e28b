"""Memory tables whose rows a pass must fetch, from tiers or from expert workers."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moesaic.workers.footprint import found_rows_bytes, tables_taking_turns
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.lookups.reference import Found
from moesaic.workers.kernels.memory import allocate, upload
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.services.tables_interface import Table, TableCall, TableSpec
from moesaic.workers.tables.disk import Arriving
from moesaic.workers.tables.row_index import Rows


def fetched_tables(
    spec: ModelSpec, kernels: Kernels, max_rows: int, start: Callable[[int, Rows], Arriving]
) -> dict[str, Table]:
    """The model's tables by name, whose lookups call `start` with a table's index and the rows.

    Tables that are never in one lookup share the memory for their found rows.
    """
    tables: dict[str, Table] = {}
    for sharers in tables_taking_turns(spec):
        size_bytes = max(found_rows_bytes(table, max_rows, kernels.dtype.itemsize) for table in sharers)
        memory = allocate((size_bytes // kernels.dtype.itemsize,), kernels.dtype, kernels.device)
        places = allocate((max_rows * max(table.rows_per_token for table in sharers),), torch.int32, kernels.device)
        for table in sharers:
            rows = memory[: len(memory) - len(memory) % table.width].view(-1, table.width)
            tables[table.name] = _FetchedTable(table, partial(start, spec.memory_tables.index(table)), rows, places)
    return tables


class _FetchedTable:
    """A `Table` that fetches each row of a lookup once, and puts the rows at addresses that recordings can keep."""

    is_resident = False

    def __init__(self, spec: TableSpec, start: Callable[[Rows], Arriving], memory: Tensor, places: Tensor) -> None:
        self._spec = spec
        self._start = start
        self._memory = memory
        self._places = places

    def prepare(self, addresses: Tensor) -> TableCall:
        if addresses.numel() > len(self._places):
            raise ValueError(f"{addresses.numel()} addresses came for buffers of {len(self._places)}")
        places = self._places[: addresses.numel()]
        under_way: list[tuple[Arriving, Rows]] = []

        def start() -> None:
            rows, order = np.unique(addresses.cpu().numpy().ravel(), return_inverse=True)
            if rows[0] < 0 or rows[-1] >= self._spec.rows:
                raise ValueError(f"an address lies outside the memory table {self._spec.name}")
            under_way[:] = [(self._start(rows), order.astype(np.int32))]  # a step that was cut short may have left one

        def wait() -> None:
            arriving, order = under_way.pop()
            values = arriving()
            self._memory[: len(values)].copy_(values, non_blocking=True)
            places.copy_(upload(order, places.device))

        return TableCall(start, wait, Found(self._memory, places.view(addresses.shape)))
