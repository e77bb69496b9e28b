"""Experts that live in expert workers."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moesaic.protos.contracts.placement import Placement
from moesaic.protos.process.network import Address
from moesaic.workers.exchange.device.link import IpcLink
from moesaic.workers.exchange.mailboxes.links import MailboxCarrier, MailboxLink
from moesaic.workers.exchange.protocol.buffers import BufferPool, Slot, Split
from moesaic.workers.exchange.protocol.link import Carrier, Link
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.remote_peers import RemotePeers
from moesaic.workers.exchange.splitting import HostSplitter, choose_splitter
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.exchange.transports.caller import TransportCarrier, TransportLink
from moesaic.workers.kernels.interface import Kernels, NativeKernels
from moesaic.workers.models.services.experts_interface import ExpertCall, Waits

if TYPE_CHECKING:
    from moesaic.workers.exchange.device.carrier import IpcCarrier


class RemoteExperts(RemotePeers):
    """Sends each layer's rows to the expert workers that hold their experts, and collects the outputs."""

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
        self.links: list[Link] = []
        self._splitter = choose_splitter(end.terms, kernels)
        self.splits_on_device = not isinstance(self._splitter, HostSplitter)
        self.can_record = self.splits_on_device or (end.terms.format == "exact" and isinstance(kernels, NativeKernels))
        self.changes = 0
        self.kernels = kernels
        self._max_rows = max_rows
        self._timeline = timeline or Timeline("")
        self._pools_made = 0
        self._busy_slots: set[int] = set()
        self._carriers: list[Carrier] = []
        self._mailboxes: MailboxCarrier | None = None
        self._ipc: IpcCarrier | None = None
        if "ipc" in end.transports:
            from moesaic.workers.exchange.device import carrier  # it needs Triton

            self._ipc = carrier.IpcCarrier(end.device)
        self._pool: BufferPool | None = None
        self._slots: list[Slot] = []
        self._timeline.also_moved_s = lambda: self._mailboxes.moved_s if self._mailboxes else 0.0
        super().__init__(peers, placement, end, max_rows, on_change)

    @property
    def is_recordable(self) -> bool:
        """A traced step comes back to Python at each call, so that the timeline can note it."""
        return self.can_record and self._carriers in ([self._mailboxes], [self._ipc]) and not self._timeline.is_on

    @property
    def waits_on_device(self) -> bool:
        return self._ipc in self._carriers

    @property
    def generation(self) -> Hashable:
        """A device finds the peers and the routes in its tables, so only new buffers outdate its recordings."""
        return self._pools_made if self.splits_on_device else (self.changes, self._timeline.is_on)

    @property
    def waits(self) -> Waits:
        own = [carrier.waits for carrier in self._carriers]
        return Waits(sum(waits.waited_ns for waits in own), sum(waits.experts_ns for waits in own))

    def apply_changes(self) -> None:
        """Call this between steps, and after a `LinkLostError`. Raises `StrandedError` while there is no link."""
        has_lost_link = any(link.failure for link in self.links)  # its own thread may not have said so yet
        if not self._is_stale and not self._busy_slots and self.links and not has_lost_link:
            return
        self._is_stale = False
        for carrier in self._carriers:
            carrier.drain()
        self._busy_slots.clear()
        self._link_set.prune()
        placement = self._placement
        links = self._link_set.links()
        if links != self.links:
            self._renew_buffers(links)
        peer_of = self._routes(placement, links, slice(self._end.terms.layers))
        self._splitter.use(self._slots, torch.tensor(peer_of, dtype=torch.int32))
        self.changes += 1
        self.placement_version = placement.version

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> ExpertCall:
        index = next(slot.index for slot in self._slots if slot.index not in self._busy_slots)
        return self.dispatch_in(index, None, layer, rows, expert_ids, weights)

    def dispatch_in(
        self, index: int, real_rows: Tensor | None, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> ExpertCall:
        """As `dispatch`, in that slot. If it `splits_on_device`, rows past `real_rows` repeat the one before them."""
        self.kernels.rest()
        slot = self._slots[index]
        if rows.shape[0] > slot.most_rows:
            raise ValueError(f"{len(rows)} rows came for buffers of {slot.most_rows}")
        split = self._splitter.split(slot, layer, rows, expert_ids, weights, real_rows)
        return ExpertCall(  # a recording may repeat these after the links have changed
            start=lambda: self.send(self._slots[index], layer, split),
            wait=lambda: self.receive(self._slots[index], layer),
            combine=lambda: self.kernels.combine(self._slots[index].outputs, split.order, split.weights),
        )

    def confirm(self) -> None:
        """Call this once the device has finished a step. A GPU that loses a link goes on, and only this raises."""
        if self._ipc:
            self._ipc.confirm()

    def send(self, slot: Slot, layer: int, split: Split) -> None:
        self._busy_slots.add(slot.index)
        for carrier in self._carriers:
            carrier.put(slot, layer, split.counts[: len(self.links)])

    def receive(self, slot: Slot, layer: int) -> None:
        for carrier in self._carriers:
            carrier.wait(slot)
        if self._timeline.is_on:
            self._trace(slot, layer)
        self._busy_slots.remove(slot.index)

    def _renew_buffers(self, links: list[Link]) -> None:
        """A lost peer may wake up and write to the old buffers, so on the host they are replaced. A GPU has no room for
        a second set. Only this worker's own transports write to it, so its buffers are kept once those have stopped.
        """
        lost = [link for link in self.links if link not in links]
        if not ((self._end.staged or self._ipc) and all(link.await_release() for link in lost)):
            self._pool = None
        self.links = links
        self._slots = []
        self._carriers = []
        if self._ipc:
            self._ipc.use(links)
        if links:
            if not self._pool:  # peers that answer later get room now, before the KV cache takes the memory
                peers = 0 if self._ipc else max(len(links), len(self.addresses))
                self._pools_made += 1
                self._pool = BufferPool(self._end, peers, self._max_rows, shared="shm" in self._end.transports)
            self._slots = self._pool.slots_for([link.requests for link in links])
            if self._ipc and any(isinstance(link, IpcLink) for link in links):
                self._carriers.append(self._ipc)
            if any(isinstance(link, MailboxLink) for link in links):
                self._mailboxes = MailboxCarrier(links, self._pool, self._end.terms, self.kernels)
                self._carriers.append(self._mailboxes)
            if any(isinstance(link, TransportLink) for link in links):
                self._carriers.append(TransportCarrier(links, self._end.terms))

    def _trace(self, slot: Slot, layer: int) -> None:
        timeline = self._timeline
        timeline.waited(time.time_ns())
        what = layer, timeline.micro_batch
        for carrier in self._carriers:
            for peer, times in carrier.times(slot).items():
                peer_id = self.links[peer].peer_id
                timeline.add(peer_id, "experts", "experts", times.pass_started, times.pass_ended, *what)
                if times.send_started:
                    track = timeline.worker_id, f"link to {peer_id}"
                    timeline.add(*track, "send", times.send_started, times.send_ended, *what)
                    timeline.add(*track, "receive", times.receive_started, times.receive_ended, *what)
