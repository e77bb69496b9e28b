"""The attention worker's end of a link."""

import itertools
import socket
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.network import Address
from moesaic.protos.process.silence import SilenceTimer
from moesaic.workers.exchange.buffers import BufferPool, RequestBuffer, Slot
from moesaic.workers.exchange.handshake import offer
from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.exchange.transports.interface import Transport
from moesaic.workers.exchange.transports.wire import CallError, Header, Kind, LinkError, Wire


class LinkLostError(UnavailableError):
    """A link ended before its call was answered. The call may be sent again over another link."""


@dataclass(slots=True)
class Call:
    """One request and its reply. The link owns its buffers until the reply comes, or else until `await_release`."""

    layer: int
    rows: int
    pairs: int
    slot: Slot
    request: RequestBuffer
    reply: slice  # of the slot's outputs
    done: Header | None = None  # once the reply is there
    transfers_ns: tuple[int, ...] = ()  # when each payload began and ended


class Link(ABC):
    """A connection to one expert worker. Its watcher thread ends every wait if the peer dies or falls silent."""

    description: str

    def __init__(self, peer_id: str, wire: Wire, timeout_s: float) -> None:
        self.peer_id = peer_id
        self.failure: str | None = None
        self.failed_in_call = False  # whether the peer failed because its checkpoint is damaged
        self._wire = wire
        self._timeout_s = timeout_s
        self._call_ids = itertools.count()
        self._calls: dict[int, Call] = {}
        self._silence = SilenceTimer(timeout_s)
        self._changed = threading.Condition()  # notified on a failure, and when another thread finishes a call
        wire.established()
        self._watcher = threading.Thread(target=self._watch, name=f"watch {peer_id}", daemon=True)
        self._watcher.start()

    def use(self, pool: BufferPool) -> None:  # noqa: B027 (most links need not)
        """Announce the buffers that later calls will use. No call may be in flight."""

    def start(self, call: Call) -> None:
        if self.failure:
            raise LinkLostError(self.failure)
        call_id = next(self._call_ids) % 2**32
        slot = call.slot
        self._calls[call_id] = call
        reply_at = slot.outputs_offset + call.reply.start * slot.row_bytes
        header = Header(
            Kind.CALL, call_id, call.layer, call.rows, call.pairs, slot.index, call.request.offset, reply_at
        )
        try:
            self._wire.send(header)
        except OSError:
            self._lose("its connection closed")

    @abstractmethod
    def wait(self, call: Call) -> None:
        """Returns once the call is answered, or raises `LinkLostError`."""

    def await_release(self) -> bool:
        """Wait, at most for the timeout, until nothing can write to a lost link's buffers. Returns whether it is so."""
        return not self._calls

    def await_end(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure)

    def close(self) -> None:
        self._lose("the link was closed")
        self._watcher.join()

    def _receive(self) -> Header:
        header = self._wire.receive()
        self._silence.hear()
        if header.kind == Kind.NOTE:
            raise LinkError(f"it sent the unexpected note {self._wire.receive_note(header)}")
        return header

    def _watch(self) -> None:
        while not self._wire.wait_for_hang_up(self._silence.tick_s):
            self._tick()
            self._silence.tick()
            if self._silence.has_expired:
                self._lose(f"it was silent for {self._timeout_s:g} s")
        self._lose("its connection closed")
        self._shut_down()

    def _tick(self) -> None:  # noqa: B027 (most links have a thread of their own for it)
        """Read the heartbeats of an idle link."""

    @abstractmethod
    def _shut_down(self) -> None: ...

    def _lose(self, reason: str | Exception) -> None:
        in_call = isinstance(reason, CallError)
        if not isinstance(reason, str | LinkError):
            reason = f"its link broke ({reason})"
        with self._changed:
            if self.failure:
                return
            self.failed_in_call = in_call
            self.failure = f"expert worker {self.peer_id} was lost: {reason}"
            self._wire.hang_up()
            self._changed.notify_all()


class TransportLink(Link):
    """A link whose payloads go over gloo or NCCL.

    A second thread reads the callee's headers and moves the payloads. It can get stuck in a transfer to a dead peer,
    so nothing may depend on its returning.
    """

    def __init__(self, peer_id: str, wire: Wire, timeout_s: float, transport: Transport) -> None:
        self.description = transport.description
        self._transport = transport
        self._unconfirmed: dict[int, Header] = {}  # the DONE of each reply that has arrived without its SENT
        super().__init__(peer_id, wire, timeout_s)
        self._follower = threading.Thread(target=self._follow, name=f"link {peer_id}", daemon=True)
        self._follower.start()

    def start(self, call: Call) -> None:
        self._transport.follow_compute()
        super().start(call)

    def wait(self, call: Call) -> None:
        with self._changed:
            self._changed.wait_for(lambda: call.done or self.failure)
        if not call.done:
            raise LinkLostError(self.failure)

    def await_release(self) -> bool:
        if self._calls:
            self._follower.join(self._timeout_s)  # it ends after its last transfer and the transport's abort
        return not self._calls or not self._follower.is_alive()

    def _follow(self) -> None:
        try:
            while True:
                self._handle(self._receive())
        except Exception as error:
            self._lose(error)
        self._watcher.join()
        self._wire.close()

    def _handle(self, header: Header) -> None:
        started_ns = time.time_ns()
        if header.kind == Kind.READY:
            call = self._calls[header.call]
            self._transport.send(call.request.views(call.rows)[0]).wait()
            call.transfers_ns += started_ns, time.time_ns()
            if self._transport.needs_confirmation:
                self._wire.send(Header(Kind.SENT, header.call))
        elif header.kind == Kind.DONE:
            call = self._calls[header.call]
            self._transport.receive(call.slot.outputs[call.reply]).wait()
            call.transfers_ns += started_ns, time.time_ns()
            if self._transport.needs_confirmation:
                self._unconfirmed[header.call] = header
            else:
                self._finish(header)
        elif header.kind == Kind.SENT:
            self._finish(self._unconfirmed.pop(header.call))

    def _finish(self, done: Header) -> None:
        with self._changed:
            self._calls.pop(done.call).done = done
            self._changed.notify_all()

    def _shut_down(self) -> None:
        self._transport.abort()


class SharedLink(Link):
    """A link through shared memory. The waiting thread reads the socket itself, which saves waking another thread."""

    description = "shm"

    def __init__(self, peer_id: str, wire: Wire, timeout_s: float) -> None:
        self._reading = threading.Lock()
        super().__init__(peer_id, wire, timeout_s)

    def use(self, pool: BufferPool) -> None:
        assert pool.segment
        try:
            self._wire.send_memory(pool.segment.descriptor)
        except OSError:
            self._lose("its connection closed")

    def wait(self, call: Call) -> None:
        with self._reading:
            while not call.done:
                if self.failure:
                    raise LinkLostError(self.failure)
                self._read_one()

    def _read_one(self) -> None:
        try:
            header = self._receive()
            if header.kind == Kind.DONE:
                self._calls.pop(header.call).done = header
        except Exception as error:
            self._lose(error)

    def _tick(self) -> None:
        if self._reading.acquire(blocking=False):
            while not self.failure and self._wire.can_receive():
                self._read_one()
            self._reading.release()

    def _shut_down(self) -> None:
        with self._reading:
            self._wire.close()


def connect(peer_id: str, address: Address, end: LinkEnd, max_rows: int) -> Link:
    wire = None
    try:
        wire = Wire(socket.create_connection(address, end.timeout_s), end.handshake_s)
        if transport := offer(wire, end, max_rows):
            return TransportLink(peer_id, wire, end.timeout_s, transport)
        return SharedLink(peer_id, wire, end.timeout_s)
    except (LinkError, OSError, RuntimeError) as error:
        if wire:
            wire.close()
        raise UnavailableError(f"cannot link to expert worker {peer_id} at {address}: {error}") from None
