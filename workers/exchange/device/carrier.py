"""Making the calls on `ipc` links. `put` and `wait` only launch kernels, so a CUDA graph can hold them."""

from collections.abc import Sequence

import torch
from torch import Tensor, int32, int64

from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES, MAX_WORKERS
from moesaic.workers.exchange.device import caller_kernels
from moesaic.workers.exchange.device.link import IpcLink
from moesaic.workers.exchange.protocol.buffers import Slot
from moesaic.workers.exchange.protocol.link import CallTimes, Link, LinkLostError
from moesaic.workers.kernels.gpu.launching import UNFUSED, copying_warps, padded
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.kernels.streams import Mark
from moesaic.workers.models.services.experts_interface import Waits

_SIGNALLING_PROGRAMS = 8  # that share out the peers
_COPYING_PROGRAMS = 256


class IpcCarrier:
    """The `Carrier` of `ipc` links. One lasts through all changes of links, so that a graph finds them in its table."""

    waits = Waits()  # the host never waits

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._table = allocate((MAX_MICRO_BATCHES, MAX_WORKERS, caller_kernels.COLUMNS.value), int64, device)
        self._peers = allocate((1,), int32, device)
        self._waited_at = allocate((1,), int64, device)
        self._links: list[IpcLink] = []
        self._counts: dict[int, Tensor] = {}  # by slot, from `put` to `wait`

    def use(self, links: Sequence[Link]) -> None:
        """Write these links into the device's table. No call may be open."""
        rows = [[_addresses(link, slot) for link in links] for slot in range(MAX_MICRO_BATCHES)]
        self._table[:, : len(links)] = torch.tensor(rows, dtype=int64).view(self._table[:, : len(links)].shape)
        self._peers.fill_(len(links))
        self._links = [link for link in links if isinstance(link, IpcLink)]  # the table has only their addresses

    def put(self, slot: Slot, layer: int, counts: Tensor) -> None:
        self._counts[slot.index] = counts
        caller_kernels.put[(_SIGNALLING_PROGRAMS,)](
            self._table[slot.index], self._peers, counts, self._waited_at, layer, num_warps=1, **UNFUSED
        )

    def wait(self, slot: Slot) -> None:
        self._await_answers(slot.index)
        width = slot.outputs.shape[1]
        caller_kernels.collect[(min(_COPYING_PROGRAMS, len(slot.outputs)),)](
            *(self._table[slot.index], self._peers, self._counts.pop(slot.index), slot.outputs, self._waited_at),
            *(width, padded(width)),
            num_warps=copying_warps(slot.outputs),
            **UNFUSED,
        )

    def confirm(self) -> None:
        """Raise if a call that the device has finished may have ended without its reply."""
        for link in self._links:
            if link.failure:
                raise LinkLostError(link.failure)

    def drain(self) -> None:
        while self._counts:
            self._await_answers(self._counts.popitem()[0])
        Mark(self._device).wait()

    def times(self, slot: Slot) -> dict[int, CallTimes]:
        return {}

    def _await_answers(self, slot: int) -> None:
        caller_kernels.wait[(_SIGNALLING_PROGRAMS,)](self._table[slot], self._peers, num_warps=1, **UNFUSED)


def _addresses(link: Link, slot: int) -> list[int]:
    if not isinstance(link, IpcLink):
        return [0] * caller_kernels.COLUMNS.value
    peers = link.peers_outbox
    letters = link.outbox.letter_address(slot), peers.letter_address(slot)
    return [*letters, peers.payload_address(slot), link.is_lost.data_ptr()]
