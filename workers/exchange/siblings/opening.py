"""Opening links to siblings, and accepting theirs."""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import replace

from moesaic.protos.process.network import Address
from moesaic.workers.exchange.handshake import accept, offer, open_transport
from moesaic.workers.exchange.protocol.acceptor import Acceptor
from moesaic.workers.exchange.protocol.terms import MAILBOXES, LinkEnd
from moesaic.workers.exchange.protocol.wire import LinkError, Wire
from moesaic.workers.exchange.siblings.channel import Channel
from moesaic.workers.exchange.transports.interface import CALLEE, CALLER

_ROWS = 1  # the handshake's size of a call, which a channel has no use for


def sibling_end(end: LinkEnd, identity: str) -> LinkEnd:
    """Two workers link only if they have the same `identity`, which must cover all that decides their bits."""
    transports = tuple(name for name in end.transports if name != "ipc")
    return replace(end, terms=replace(end.terms, fingerprint=identity), transports=transports)


def open_channel(address: Address, end: LinkEnd) -> Channel | None:
    with contextlib.suppress(LinkError, OSError, RuntimeError), contextlib.ExitStack() as on_failure:
        wire = Wire(socket.create_connection(address, end.timeout_s), end.handshake_s)
        on_failure.callback(wire.close)
        channel = _channel(offer(wire, end, _ROWS)[0], wire, CALLER, end)
        on_failure.pop_all()
        return channel
    return None


def accept_channels(end: LinkEnd, serve: Callable[[Channel], None]) -> Acceptor:
    """Listen for siblings. `serve` gets each new channel on a thread of its own, and must run it."""

    def shake_hands(wire: Wire) -> None:
        with contextlib.closing(wire), contextlib.suppress(LinkError, OSError, RuntimeError, KeyError, TypeError):
            serve(_channel(accept(wire, end).kind, wire, CALLEE, end))

    return Acceptor(end.host, "an attention worker's siblings", end.handshake_s, shake_hands)


def _channel(kind: str, wire: Wire, rank: int, end: LinkEnd) -> Channel:
    return Channel(wire, None if kind in MAILBOXES else open_transport(kind, wire, rank, end), end)
