"""Payloads from GPU to GPU: NVLink inside a node, RoCE between nodes."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.exchange.protocol.wire import LinkError, Wire
from moesaic.workers.exchange.transports.interface import CALLER, Transfer
from moesaic.workers.exchange.transports.nccl_environment import SETUP_TIMEOUT_S, describe_route, read_log
from moesaic.workers.exchange.transports.rendezvous import WireStore
from moesaic.workers.kernels.streams import SideStream

_IGNORED_TAG = 0
_FIRST_PAYLOAD_BYTES = 16 << 20  # enough to open every channel


def _new_group(store: WireStore, rank: int) -> Any:
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options(is_high_priority_stream=True)
    options.config.blocking = 0  # otherwise a call into NCCL would hang if the peer died during it
    return nccl(store, rank, 2, options)


class NcclTransport:
    """A transport over an NCCL communicator of two ranks. Each link has its own, and its own CUDA stream.

    Computation never waits for that stream. So transfers overlap it, and a stuck one blocks only the link's threads.
    """

    needs_confirmation = True  # if a send is aborted, its receive succeeds without any data

    def __init__(self, wire: Wire, rank: int, timeout_s: float, device: torch.device) -> None:
        self._peer = 1 - rank
        self._stream = SideStream(device)
        self._sent_stream = SideStream(device, only_waits=True)  # so that no receive waits for a later send
        self._aborted = threading.Event()
        self._aborting = threading.Lock()
        self._awaited: dict[SideStream, object] = {}
        self._timeout_s = max(timeout_s, SETUP_TIMEOUT_S)
        wire.set_timeout(self._timeout_s)
        self._store = WireStore(wire)
        self._group = _new_group(self._store, rank)
        tick_s = heartbeat_interval_s(timeout_s)
        threading.Thread(target=self._abort_when_stuck, args=(tick_s,), name="nccl timeout", daemon=True).start()
        try:
            # NCCL connects, and takes its memory, at the first transfer each way. That must not be in a step.
            read_log()
            payload = torch.empty(_FIRST_PAYLOAD_BYTES, dtype=torch.uint8, device=device)
            self.follow_compute()
            for post in (self.send, self.receive) if rank == CALLER else (self.receive, self.send):
                post(payload).wait()
            self._store.finish()
        except BaseException:
            self.abort()
            raise
        self._timeout_s = timeout_s
        self.description = describe_route(read_log())

    def follow_compute(self) -> None:
        self._stream.follow_compute()

    def send(self, payload: Tensor) -> Transfer:
        return _Transfer(self, self._post(self._group.send, payload), self._sent_stream)

    def receive(self, payload: Tensor) -> Transfer:
        return _Transfer(self, self._post(self._group.recv, payload), self._stream)

    def abort(self) -> None:
        with self._aborting:
            if not self._aborted.is_set():
                self._aborted.set()
                self._group.abort()

    def finish(self, work: Any, stream: SideStream) -> None:
        self._awaited[stream] = work
        with stream.current():
            work.wait()  # this makes the stream wait, not the host
        stream.finish()
        del self._awaited[stream]
        self._check()  # an aborted transfer ends just like a successful one

    def _post(self, operation: Any, payload: Tensor) -> Any:
        self._check()
        with self._stream.current():
            return operation([payload], self._peer, _IGNORED_TAG)

    def _check(self) -> None:
        if self._aborted.is_set():
            raise LinkError("its transfer was aborted")

    def _abort_when_stuck(self, tick_s: float) -> None:
        """Abort a transfer that passes the timeout. With a frozen peer, it would occupy part of the GPU for ever."""
        waits_s: dict[int, tuple[object, float]] = {}  # by id; each work is kept so that its id is not reused
        while not self._aborted.wait(tick_s):
            waits_s = {
                id(work): (work, waits_s[id(work)][1] + tick_s if id(work) in waits_s else 0.0)
                for work in self._awaited.copy().values()
            }
            if any(waited_s > self._timeout_s for _, waited_s in waits_s.values()):
                self.abort()


@dataclass(frozen=True)
class _Transfer:
    transport: NcclTransport
    work: Any
    stream: SideStream

    def wait(self) -> None:
        self.transport.finish(self.work, self.stream)
