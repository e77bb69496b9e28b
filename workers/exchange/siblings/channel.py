"""One end of a link between two attention workers."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.protocol.wire import Header, Kind, LinkError, Wire
from moesaic.workers.exchange.transports.interface import Transport

_PIECE_BYTES = 8 << 20  # each has the whole timeout
_NOTHING = torch.empty(0, dtype=torch.uint8)


class Message(NamedTuple):
    """A message between siblings. Those who use the channel give its kind and its numbers their meaning."""

    kind: str
    numbers: tuple[int, ...] = ()
    payload: Tensor = _NOTHING  # bytes on the worker's device, which nobody changes once it is sent


class Channel:
    """Carries messages both ways, in order. A thread for each direction does all the waiting, so `send` never blocks.

    It ends when the peer hangs up, or is silent for the timeout.
    """

    def __init__(self, wire: Wire, transport: Transport | None, end: LinkEnd) -> None:
        self.has_ended = False
        self._wire = wire
        self._transport = transport
        self._end = end
        self._outgoing: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        wire.set_timeout(end.timeout_s)

    def send(self, message: Message) -> None:
        if not self.has_ended:
            if self._transport:
                self._transport.follow_compute()
            self._outgoing.put(message)

    def run(self, on_message: Callable[[Message], None]) -> None:
        """Receive on the calling thread, and return once the channel has ended."""
        sender = threading.Thread(target=self._keep_sending, name="send to sibling", daemon=True)
        sender.start()
        try:
            with contextlib.suppress(LinkError, OSError, RuntimeError):
                while True:
                    on_message(self._receive())
        finally:
            self.close()
            if self._transport:
                self._transport.abort()
            sender.join()
            self._wire.close()

    def close(self) -> None:
        self.has_ended = True
        self._outgoing.put(None)
        self._wire.hang_up()

    def _receive(self) -> Message:
        note = self._wire.receive_note()
        payload = torch.empty(note["bytes"], dtype=torch.uint8, device=self._end.device)
        for piece in _pieces(payload):
            if not self._transport:
                self._wire.receive_payload(piece.numpy().data)
                continue
            self._transport.follow_compute()  # which may still read this memory's last contents
            self._transport.receive(piece).wait()
            if self._transport.needs_confirmation and self._wire.receive().kind != Kind.SENT:
                raise LinkError("the peer does not speak the link protocol")
        return Message(note["kind"], tuple(note["numbers"]), payload)

    def _keep_sending(self) -> None:
        with contextlib.suppress(LinkError, OSError, RuntimeError):
            while not self.has_ended:
                try:
                    if message := self._outgoing.get(timeout=heartbeat_interval_s(self._end.timeout_s)):
                        self._send(message)
                        del message  # or its payload would stay in memory
                except queue.Empty:
                    self._wire.send(Header(Kind.ALIVE))
        self.close()

    def _send(self, message: Message) -> None:
        self._wire.send_note(kind=message.kind, numbers=message.numbers, bytes=len(message.payload))
        for piece in _pieces(message.payload):
            if not self._transport:
                self._wire.send_payload(piece.numpy().data)
                continue
            self._transport.send(piece).wait()
            if self._transport.needs_confirmation:
                self._wire.send(Header(Kind.SENT))


def _pieces(payload: Tensor) -> list[Tensor]:
    return [payload[start : start + _PIECE_BYTES] for start in range(0, len(payload), _PIECE_BYTES)]
