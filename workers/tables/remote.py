"""Rows of memory tables that live in expert workers."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.errors import StrandedError, UnavailableError
from moesaic.protos.process.network import Address
from moesaic.workers.exchange.protocol.terms import ROWS, LinkEnd
from moesaic.workers.exchange.remote_peers import RemotePeers
from moesaic.workers.exchange.rows.link import RowLink, RowRequest
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.tables.disk import Arriving
from moesaic.workers.tables.fetched import fetched_tables
from moesaic.workers.tables.row_index import Rows


class _Part(NamedTuple):
    """The rows of a lookup that one worker was asked for."""

    link: RowLink
    request: RowRequest
    rows: Rows
    values: Tensor


class RemoteRows(RemotePeers):
    """Asks the expert workers that hold their sections for a lookup's rows.

    If a link is lost, only its rows are asked for again, elsewhere, and the step goes on.
    """

    def __init__(
        self,
        peers: Mapping[str, Address],
        placement: Placement,
        spec: ModelSpec,
        end: LinkEnd,
        kernels: Kernels,
        max_rows: int,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.links: list[RowLink] = []
        self._spec = spec
        self._kernels = kernels
        self._status = TierStatus()
        self._peer_of: list[NDArray[np.intp]] = []  # for each table and section, a place in `links`
        super().__init__(peers, placement, replace(end, transports=(ROWS,)), max_rows, on_change)
        self.tables = fetched_tables(spec, kernels, max_rows, self.start)

    def apply_changes(self) -> None:
        if not self._is_stale and self.links and not any(link.failure for link in self.links):
            return
        self._is_stale = False
        self._link_set.prune()
        placement = self._placement
        self.links = cast(list[RowLink], self._link_set.links())
        routes = self._routes(placement, self.links, slice(self._spec.moe_layer_count, None))
        self._peer_of = [np.array(table) for table in routes]
        self.placement_version = placement.version

    def start(self, table: int, rows: Rows) -> Arriving:
        """Ask for rows, which must be distinct and in rising order. Returns the function that waits for them."""
        parts = self._ask(table, rows)

        def finish() -> Tensor:
            self._kernels.rest()  # the expert workers may need the cores
            started_s = time.perf_counter()
            answered = self._collect(table, parts)
            self._status.stall_s += time.perf_counter() - started_s
            self._status.hits += len(rows)
            self._status.read_bytes += sum(part.values.nbytes for part in answered)
            if len(answered) == 1:
                return answered[0].values
            values = answered[0].values.new_empty(len(rows), answered[0].values.shape[1])
            for part in answered:
                values.index_copy_(0, torch.from_numpy(rows.searchsorted(part.rows)), part.values)
            return values

        return finish

    def measure(self) -> dict[str, TierStatus]:
        return {"remote": self._status}

    def _ask(self, table: int, rows: Rows) -> list[_Part]:
        spec = self._spec.memory_tables[table]
        if not self.links:  # another lookup of this step has found that out
            self.apply_changes()
        peers = self._peer_of[table][rows // spec.section_rows]
        parts = []
        for peer in np.flatnonzero(np.bincount(peers)).tolist():
            link = self.links[peer]
            own = rows[peers == peer]
            values = torch.empty(len(own), spec.width, dtype=self._kernels.dtype)
            parts.append(_Part(link, link.ask(table, own.tobytes(), values), own, values))
        return parts

    def _collect(self, table: int, parts: list[_Part]) -> list[_Part]:
        """Wait for the replies, and ask again for the rows of lost links. Returns the parts that were answered."""
        answered = []
        unable: set[str] = set()
        for _ in range(2 * len(self.addresses) + 2):  # lost links come back, and may be lost again
            lost = []
            for part in parts:
                if part.link.await_reply(part.request):
                    answered.append(part)
                else:
                    lost.append(part)
            if not lost:
                return answered
            failure = str(lost[0].link.failure)
            unable |= {part.link.peer_id for part in lost if part.link.failed_in_call}
            if unable and unable >= self.addresses.keys():  # as with a damaged checkpoint
                raise UnavailableError(failure)
            self.apply_changes()
            parts = self._ask(table, np.sort(np.concatenate([part.rows for part in lost])))
        raise StrandedError(f"its links keep failing: {failure}")
