"""The seam for experts that live in expert workers."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.protos.network import Address
from moesaic.protos.placement import Placement
from moesaic.workers.exchange.caller import Call, Link, connect
from moesaic.workers.exchange.payloads import BufferPool, Slot, reply_rows
from moesaic.workers.exchange.seam import Handle, Waits
from moesaic.workers.exchange.splitting import Split, choose_splitter
from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.kernels.interface import Kernels, RowSplitting
from moesaic.workers.timeline import Timeline


class _Dispatch(NamedTuple):
    layer: int
    slot: Slot
    split: Split
    calls: list[tuple[Link, Call]]


class RemoteExperts:
    is_local = False

    def __init__(
        self,
        peers: Mapping[str, Address],
        placement: Placement,
        end: LinkEnd,
        kernels: Kernels,
        max_rows: int,
        on_lost: Callable[[str], None],
        timeline: Timeline | None = None,
    ) -> None:
        """Opens a link to each peer."""
        pool = BufferPool(end, len(peers), max_rows, shared="shm" in end.transports)
        self.links = [connect(peer_id, address, end, pool, on_lost) for peer_id, address in peers.items()]
        self.waits = Waits()
        self.can_record = end.terms.format == "exact" and isinstance(kernels, RowSplitting)
        self._terms = end.terms
        self._kernels = kernels
        self._timeline = timeline or Timeline("")
        self._slots, self._free = pool.slots, {slot.index for slot in pool.slots}
        self._split = choose_splitter(end.terms.format, kernels, pool.slots)
        indices = {peer_id: index for index, peer_id in enumerate(peers)}
        self._peer_of = [
            torch.tensor([indices[holders[0]] for holders in layer], dtype=torch.int32) for layer in placement.holders
        ]

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        self.start(handle := self.prepare(layer, rows, expert_ids, weights))
        return handle

    def combine(self, handle: _Dispatch) -> Tensor:
        self.wait(handle)
        return self.gather(handle)

    def prepare(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        self._kernels.rest()
        slot = self._slots[min(self._free)]
        if rows.shape[0] > slot.most_rows:
            raise ValueError(f"{len(rows)} rows came for buffers of {slot.most_rows}")
        return _Dispatch(layer, slot, self._split(slot, self._peer_of[layer], rows, expert_ids, weights), [])

    def start(self, handle: _Dispatch) -> None:
        layer, slot, split, calls = handle
        self._free.remove(slot.index)
        calls.clear()
        start = 0
        for link, request, (row_count, pairs) in zip(self.links, slot.requests, split.counts.tolist(), strict=True):
            if pairs:
                end = start + reply_rows(self._terms, row_count, pairs)
                link.start(call := Call(layer, row_count, pairs, slot, request, slice(start, end)))
                calls.append((link, call))
                start = end

    def wait(self, handle: _Dispatch) -> None:
        # If a wait fails, the slot stays out of the pool: a frozen peer may wake and write to it.
        started_ns, busy_ns = time.time_ns(), 0
        for link, call in reversed(handle.calls):  # the last to start tends to end last, so one sleep covers all
            link.wait(call)
            assert call.done
            busy_ns = max(busy_ns, call.done.held_ns)
        ended_ns = time.time_ns()
        self.waits.waited_ns += ended_ns - started_ns
        self.waits.experts_ns += busy_ns
        if self._timeline.is_on:
            self._note(handle, ended_ns)
        self._free.add(handle.slot.index)

    def gather(self, handle: _Dispatch) -> Tensor:
        """Before the next `prepare`, which may take the same slot."""
        return self._kernels.combine(handle.slot.outputs, handle.split.order, handle.split.weights)

    def close(self) -> None:
        for link in self.links:
            link.close()

    def _note(self, handle: _Dispatch, ended_ns: int) -> None:
        timeline = self._timeline
        timeline.waited(ended_ns)
        for link, call in handle.calls:
            assert call.done
            what = call.layer, timeline.micro_batch
            timeline.add(link.peer_id, "experts", "experts", call.done.started_ns, call.done.ended_ns, *what)
            for name, start in zip(("send", "receive"), range(0, len(call.transfers_ns), 2), strict=False):
                began_ns, finished_ns = call.transfers_ns[start : start + 2]
                timeline.add(timeline.worker_id, f"link to {link.peer_id}", name, began_ns, finished_ns, *what)
