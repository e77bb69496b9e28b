"""The attention worker's end of a link."""

import itertools
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from moesaic.protos.errors import UnavailableError
from moesaic.protos.network import Address
from moesaic.protos.settings import heartbeat_interval_s
from moesaic.workers.exchange.handshake import offer
from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.exchange.transport import Transport
from moesaic.workers.exchange.wire import Header, Kind, LinkError, Wire


@dataclass
class Call:
    request: Tensor
    reply: Tensor
    ended: threading.Event = field(default_factory=threading.Event)  # by its reply, or by the link's loss
    answered: bool = False


class Link:
    """One thread follows the callee's headers and moves payloads. It can be stuck in a transfer to a dead peer, so
    a second one, which never touches the transport until the link is lost, watches for death and silence.
    """

    def __init__(
        self, peer_id: str, wire: Wire, transport: Transport, timeout_s: float, on_lost: Callable[[str], None]
    ) -> None:
        self.description = transport.description
        self._peer_id = peer_id
        self._wire = wire
        self._transport = transport
        self._timeout_s = timeout_s
        self._on_lost = on_lost
        self._call_ids = itertools.count()
        self._silent_s = 0.0
        self._lock = threading.Lock()  # for the two below
        self._calls: dict[int, Call] = {}
        self._failure: str | None = None
        wire.established()
        self._watcher = threading.Thread(target=self._watch, name=f"watch {peer_id}", daemon=True)
        self._watcher.start()
        threading.Thread(target=self._follow, name=f"link {peer_id}", daemon=True).start()

    def start(self, layer: int, rows: int, request: Tensor, reply: Tensor) -> Call:
        """Both tensors belong to the link until the call is answered; if it never is, for good."""
        call, call_id = Call(request, reply), next(self._call_ids) % 2**32
        self._transport.follow_compute()
        with self._lock:
            if self._failure:
                raise UnavailableError(self._failure)
            self._calls[call_id] = call
        try:
            self._wire.send(Header(Kind.CALL, call_id, layer, rows, reply.shape[0]))
        except OSError:
            self._lose("its connection closed")
        return call

    def wait(self, call: Call) -> None:
        call.ended.wait()
        if not call.answered:
            raise UnavailableError(self._failure)

    def close(self) -> None:
        self._on_lost = lambda failure: None
        self._lose("the link was closed")
        self._watcher.join()

    def _follow(self) -> None:
        try:
            while True:
                header = self._wire.receive()
                self._silent_s = 0.0
                if header.kind == Kind.READY:
                    self._transport.send(self._calls[header.call].request).wait()
                elif header.kind == Kind.DONE:
                    call = self._calls[header.call]
                    self._transport.receive(call.reply).wait()
                    with self._lock:
                        del self._calls[header.call]
                    call.answered = True
                    call.ended.set()
                elif header.kind != Kind.ALIVE:
                    raise LinkError(f"it sent the unexpected note {self._wire.receive_note(header)}")
        except Exception as error:
            self._lose(str(error) if isinstance(error, LinkError) else f"its link broke ({error})")
        self._watcher.join()
        self._wire.close()

    def _watch(self) -> None:
        # Silence is counted in ticks, not on the clock, so that a pause of this process is not held against the peer.
        tick_s = heartbeat_interval_s(self._timeout_s)
        while not self._wire.wait_for_hang_up(tick_s):
            self._silent_s += tick_s
            if self._silent_s > self._timeout_s:
                self._lose(f"it was silent for {self._timeout_s:g} s")
        self._lose("its connection closed")
        self._transport.abort()

    def _lose(self, reason: str) -> None:
        with self._lock:
            if self._failure:
                return
            self._failure = f"expert worker {self._peer_id} was lost: {reason}"
            self._wire.hang_up()
            for call in self._calls.values():
                call.ended.set()
        self._on_lost(self._failure)


def connect(peer_id: str, address: Address, end: LinkEnd, max_rows: int, on_lost: Callable[[str], None]) -> Link:
    """Open a link for calls of up to `max_rows` rows. `on_lost` is told, once and on any thread, if it fails."""
    wire = None
    try:
        wire = Wire(socket.create_connection(address, end.timeout_s), end.timeout_s)
        return Link(peer_id, wire, offer(wire, end, max_rows), end.timeout_s, on_lost)
    except (LinkError, OSError, RuntimeError) as error:
        if wire:
            wire.close()
        raise UnavailableError(f"cannot link to expert worker {peer_id} at {address}: {error}") from None
