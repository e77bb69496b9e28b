"""Payloads from GPU to GPU: NVLink inside a node, RoCE between nodes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.exchange.protocol.wire import LinkError, Wire
from moesaic.workers.exchange.transports.communicator import Communicator
from moesaic.workers.exchange.transports.interface import CALLEE, CALLER, Transfer
from moesaic.workers.exchange.transports.nccl_environment import describe_route, log_size, read_log, report_warnings
from moesaic.workers.exchange.transports.rendezvous import PeerWatch, WireStore
from moesaic.workers.exchange.transports.watchdog import Watchdog
from moesaic.workers.kernels.streams import SideStream

_IGNORED_TAG = 0
_FIRST_PAYLOAD_BYTES = 16 << 20  # enough to open every channel
_SETUP_TIMEOUT_S = 60
_SLOWEST_BYTES_PER_S = 50e6  # under half of a gigabit network


def _new_group(store: WireStore, rank: int) -> Communicator:
    return Communicator(store, rank)


class NcclTransport:
    """A transport with an NCCL communicator and a CUDA stream for each direction, so that both can be used at once.

    Computation never waits for those streams. So transfers overlap it, and a stuck one blocks only the link's threads.
    """

    needs_confirmation = True  # if a send is aborted, its receive succeeds without any data

    def __init__(self, wire: Wire, rank: int, timeout_s: float, device: torch.device) -> None:
        self._rank = rank
        self._peer = 1 - rank
        self._streams = {sender: SideStream(device, exclusive=True) for sender in (CALLER, CALLEE)}
        self._groups: dict[int, Communicator] = {}  # by sender
        self._is_aborted = False
        self._aborting = threading.Lock()
        self._timeout_s = max(timeout_s, _SETUP_TIMEOUT_S)
        wire.set_timeout(self._timeout_s)
        log_start = log_size()
        tick_s = heartbeat_interval_s(timeout_s)
        self._watchdog = Watchdog(tick_s, report_warnings, self.abort)
        # NCCL would wait for a dead or frozen peer until the timeout, and no other link can open meanwhile.
        peer = PeerWatch(wire, timeout_s, tick_s)
        try:
            with self._watchdog.watching(peer.is_lost):
                for sender in (CALLER, CALLEE):  # in turn: communicators that connect at the same time can deadlock
                    self._connect(sender, WireStore(wire), device)
        except BaseException:
            self.abort()
            if peer.silence.has_expired:
                raise LinkError(f"it was silent for {timeout_s:g} s while the link was set up") from None
            raise
        self._timeout_s = timeout_s
        self.description = describe_route(read_log(log_start))

    def follow_compute(self) -> None:
        for stream in self._streams.values():
            stream.follow_compute()

    def send(self, payload: Tensor) -> Transfer:
        return self._post(self._groups[self._rank].send, self._streams[self._rank], payload)

    def receive(self, payload: Tensor) -> Transfer:
        return self._post(self._groups[self._peer].recv, self._streams[self._peer], payload)

    def abort(self) -> None:
        with self._aborting:
            self._is_aborted = True
            self._watchdog.stop()
            # Both at once: an abort frees memory, which may wait for a stuck transfer on the other communicator.
            threads = [threading.Thread(target=group.abort, daemon=True) for group in self._groups.values()]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        report_warnings()

    def finish(self, posted: Transfer, size_bytes: int) -> None:
        """Wait for a transfer. With a frozen peer it would occupy part of the GPU for ever, so it has a deadline."""
        with self._watchdog.deadline(self._timeout_s + size_bytes / _SLOWEST_BYTES_PER_S):
            posted.wait()
        self._check()  # an aborted transfer ends just like a successful one

    def _connect(self, sender: int, store: WireStore, device: torch.device) -> None:
        """NCCL connects, and takes its memory, at a communicator's first transfer. That must not be in a step."""
        group = _new_group(store, self._rank)
        with self._aborting:
            self._groups[sender] = group
        payload = torch.empty(_FIRST_PAYLOAD_BYTES, dtype=torch.uint8, device=device)
        self.follow_compute()
        post = self.send if sender == self._rank else self.receive
        post(payload).wait()
        store.finish()

    def _post(
        self, operation: Callable[[list[Tensor], int, int], Transfer], stream: SideStream, payload: Tensor
    ) -> Transfer:
        self._check()
        with self._watchdog.deadline(self._timeout_s), stream.current():
            return _Transfer(self, operation([payload], self._peer, _IGNORED_TAG), payload.nbytes)

    def _check(self) -> None:
        if self._is_aborted:
            raise LinkError("its transfer was aborted")


@dataclass(frozen=True)
class _Transfer:
    transport: NcclTransport
    posted: Transfer
    size_bytes: int

    def wait(self) -> None:
        self.transport.finish(self.posted, self.size_bytes)
