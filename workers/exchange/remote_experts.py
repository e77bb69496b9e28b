"""Experts that live in expert workers."""

import contextlib
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moesaic.protos.contracts.placement import Placement
from moesaic.protos.errors import StrandedError
from moesaic.protos.process.network import Address
from moesaic.workers.exchange.buffers import BufferPool, Slot, reply_rows
from moesaic.workers.exchange.caller import Call, Link, LinkLostError
from moesaic.workers.exchange.link_set import LinkSet
from moesaic.workers.exchange.splitting import Split, Splitter, choose_splitter
from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.kernels.interface import Kernels, RowSplitting
from moesaic.workers.models.layers.experts_interface import ExpertCall, Waits


class RemoteExperts:
    """Sends each layer's rows to the expert workers that hold their experts, and collects the outputs.

    Links and placements change on other threads. Calls follow a change only after the next `apply_changes`.
    """

    is_local = False

    def __init__(
        self,
        peers: Mapping[str, Address],
        placement: Placement,
        end: LinkEnd,
        kernels: Kernels,
        max_rows: int,
        on_change: Callable[[], None] = lambda: None,
        timeline: Timeline | None = None,
    ) -> None:
        """Opens a link to each peer, and fails if none opens. `on_change` asks for a call of `apply_changes`."""
        self.links: list[Link] = []
        self.waits = Waits()
        self.can_record = end.terms.format == "exact" and isinstance(kernels, RowSplitting)
        self.generation = self.placement_version = 0
        self.kernels = kernels
        self._end = end
        self._max_rows = max_rows
        self._on_change = on_change
        self._timeline = timeline or Timeline("")
        self._in_flight: dict[int, list[tuple[Link, Call]]] = {}  # by slot
        self._pool: BufferPool | None = None
        self._slots: list[Slot] = []
        self._is_stale = True
        self._split: Splitter
        self._link_set = LinkSet(end, max_rows, self._note_change)
        self.place(peers, placement)
        self._link_set.await_first_tries()
        try:
            self.apply_changes()
        except StrandedError:
            self.close()
            raise

    def place(self, peers: Mapping[str, Address], placement: Placement) -> None:
        self.addresses = peers
        self._placement = placement
        self._link_set.want(peers)
        self._note_change()

    def apply_changes(self) -> None:
        """Call this between steps, and after a `LinkLostError`. Raises `StrandedError` while there is no link."""
        if not self._is_stale and not self._in_flight and self.links:
            return
        self._is_stale = False
        while self._in_flight:
            for link, call in self._in_flight.popitem()[1]:
                with contextlib.suppress(LinkLostError):
                    link.wait(call)
        self._link_set.prune()
        placement = self._placement
        links = self._link_set.links()
        if links != self.links:
            self._renew_buffers(links)
        if not links:
            raise StrandedError(f"it reaches no expert worker: {self._link_set.trouble}")
        indices = {link.peer_id: index for index, link in enumerate(links)}
        near = {name for name, address in self.addresses.items() if address.host == self._end.host}
        self._peer_of = [
            torch.tensor([indices[name] for name in layer], dtype=torch.int32)
            for layer in placement.routes(list(indices), near, self._end.turn)
        ]
        self.generation += 1
        self.placement_version = placement.version

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> ExpertCall:
        self.kernels.rest()
        slot = next(slot for slot in self._slots if slot.index not in self._in_flight)
        if rows.shape[0] > slot.most_rows:
            raise ValueError(f"{len(rows)} rows came for buffers of {slot.most_rows}")
        split = self._split(slot, self._peer_of[layer], rows, expert_ids, weights)
        return ExpertCall(
            start=lambda: self.send(slot, layer, split),
            wait=lambda: self.receive(slot),
            combine=lambda: self.kernels.combine(slot.outputs, split.order, split.weights),
        )

    def send(self, slot: Slot, layer: int, split: Split) -> None:
        calls = self._in_flight[slot.index] = []
        start = 0
        for link, request, (row_count, pairs) in zip(self.links, slot.requests, split.counts.tolist(), strict=True):
            if pairs:
                end = start + reply_rows(self._end.terms, row_count, pairs)
                link.start(call := Call(layer, row_count, pairs, slot, request, slice(start, end)))
                calls.append((link, call))
                start = end

    def receive(self, slot: Slot) -> None:
        calls = self._in_flight[slot.index]
        started_ns = time.time_ns()
        for link, call in reversed(calls):  # the last to start tends to end last, so one sleep covers all
            link.wait(call)
        ended_ns = time.time_ns()
        self.waits.waited_ns += ended_ns - started_ns
        self.waits.experts_ns += max((call.done.held_ns for _, call in calls if call.done), default=0)
        if self._timeline.is_on:
            self._trace(calls, ended_ns)
        del self._in_flight[slot.index]

    def close(self) -> None:
        self._link_set.close()

    def _note_change(self) -> None:
        self._is_stale = True
        self._on_change()

    def _renew_buffers(self, links: list[Link]) -> None:
        """A lost peer may wake up and write to the old buffers, so on the host they are replaced. A GPU has no room for
        a second set. Only this worker's own transports write to it, so its buffers are kept once those have stopped.
        """
        lost = [link for link in self.links if link not in links]
        if not (self._end.staged and all(link.await_release() for link in lost)):
            self._pool = None
        self.links = links
        self._slots = []
        if links:
            if not self._pool:  # peers that answer later get room now, before the KV cache takes the memory
                peers = max(len(links), len(self.addresses))
                self._pool = BufferPool(self._end, peers, self._max_rows, shared="shm" in self._end.transports)
            self._slots = self._pool.slots_for(len(links))
            self._split = choose_splitter(self._end.terms.format, self.kernels, self._slots)
            for link in links:
                link.use(self._pool)

    def _trace(self, calls: list[tuple[Link, Call]], ended_ns: int) -> None:
        timeline = self._timeline
        timeline.waited(ended_ns)
        for link, call in calls:
            assert call.done
            what = call.layer, timeline.micro_batch
            timeline.add(link.peer_id, "experts", "experts", call.done.started_ns, call.done.ended_ns, *what)
            for name, start in zip(("send", "receive"), range(0, len(call.transfers_ns), 2), strict=False):
                began_ns, finished_ns = call.transfers_ns[start : start + 2]
                timeline.add(timeline.worker_id, f"link to {link.peer_id}", name, began_ns, finished_ns, *what)
