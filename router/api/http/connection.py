"""One HTTP connection: uvicorn's protocol, with limits on what a client may keep the router waiting for.

It parses with h11. httptools loses the body of a request that offers an upgrade, sends chunks to HTTP/1.0 clients, and
takes headers of any size.
"""

import asyncio
import http
from typing import Any

import h11
import pydantic_core
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from moesaic.router.api.http.connection_table import ConnectionTable, DropReason, Phase
from moesaic.router.api.http.errors import error_body
from moesaic.router.api.http.pacing import Pacer

MAX_HEADER_BYTES = 32 << 10
MAX_CHUNKS = 8192  # of a chunked body, since each costs as much to parse as kilobytes of data

_PROGRESS_BYTES = 64 << 10  # of a body, which earn its client more time
_MAX_DEFERRED_BYTES = 8 << 10  # a longer start of a request is parsed at once, so that its body is counted
_MAX_PIPELINED_BYTES = 1 << 20  # of the requests behind the one that is being answered

_DROP_REPLIES = {
    DropReason.HEADERS_TIMEOUT: (408, "the request's headers did not arrive in time"),
    DropReason.BODY_TIMEOUT: (408, "the request's body did not arrive in time"),
    DropReason.CONNECTION_LIMIT: (429, "the router is at its limit of HTTP connections: try again later"),
    DropReason.MEMORY_LIMIT: (429, "the router has no room for more request bodies: try again later"),
    DropReason.MALFORMED: (
        400,
        f"the request is not valid HTTP/1, or has over {MAX_HEADER_BYTES:,} bytes of headers or {MAX_CHUNKS:,} chunks",
    ),
}


class _Parser(h11.Connection):
    """h11's parser, with limits on the size of the headers and the number of chunks."""

    def __init__(self) -> None:
        super().__init__(h11.SERVER, MAX_HEADER_BYTES - 1)
        self._chunks = 0

    def next_event(self) -> Any:
        event = super().next_event()
        if type(event) is h11.Request:
            self._chunks = 0
        elif type(event) is h11.Data and event.chunk_start:
            self._chunks += 1
            if self._chunks > MAX_CHUNKS:
                raise h11.RemoteProtocolError("too many chunks")
        return event


class Connection(H11Protocol):
    """One client's connection. An application finds it at `scope["state"]["connection"]`."""

    def __init__(self, config: uvicorn.Config, server_state: ServerState, table: ConnectionTable, pacer: Pacer) -> None:
        super().__init__(config, server_state, {"connection": self})
        self.table = table
        self._pacer = pacer
        self.opening: asyncio.Task[None] | None = None  # until TLS's handshake is done
        self.conn = _Parser()
        self._application: ASGIApp = self.app
        self.app = self._serve
        self._body_bytes = 0  # since the client last earned more time

    def data_received(self, data: bytes) -> None:
        if self.conn.their_state is not h11.IDLE or len(data) > _MAX_DEFERRED_BYTES or self._pacer.try_start():
            self._parse(data)
        else:
            self._unset_keepalive_if_required()
            self.flow.pause_reading()
            self._pacer.start_later(lambda: self._resume(data))

    def _resume(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        # h11 measures only headers that are incomplete, so it must not get larger ones whole.
        while data and self.table.phase(self):
            piece = data[: MAX_HEADER_BYTES // 8] if self.conn.their_state is h11.IDLE else data
            data = data[len(piece) :]
            super().data_received(piece)
            self._note_progress(len(piece))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_phase()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_phase()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_phase()

    def connection_lost(self, exc: Exception | None) -> None:
        self.table.remove(self)
        self._unset_keepalive_if_required()  # after a reset, its timer would keep this object
        super().connection_lost(exc)
        # Without these cycles it is freed at once, and not by a collection that pauses every stream.
        self.app = self._application
        self.app_state = {}
        self.cycle = self.scope = None  # type: ignore[assignment]

    def send_400_response(self, msg: str) -> None:
        self.drop(DropReason.MALFORMED)

    def drop(self, reason: DropReason) -> None:
        """Close at once. A client that is owed a reply is told why."""
        if not (phase := self.table.phase(self)):
            return
        self.table.remove(self)
        self.table.count_drop(reason)
        if self.opening and not self.transport:
            self.opening.cancel()
            return
        if self.cycle:
            self.cycle.disconnected = True
        is_owed = phase not in (Phase.IDLE, Phase.UNREAD) and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        if is_owed and not self.transport.is_closing():
            path = self.scope["path"] if self.scope and phase is Phase.BODY else ""
            self.transport.write(_refusal(*_DROP_REPLIES[reason], path))
        self.transport.close()
        self.loop.call_soon(self.transport.abort)  # `close` alone would wait for the client

    def _should_upgrade(self) -> bool:
        return False  # an offer is declined by answering as usual, and is worth no warning

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the application. If it replies before the whole body is in, read the rest before ending the reply.

        Closing with unread data resets the connection, and the client would never see the reply.
        """
        ends_early = False

        async def send_or_hold_the_end(message: Message) -> None:
            nonlocal ends_early
            if message["type"] == "http.response.start":
                is_unwanted = self.table.is_crowded or self.table.is_leaving
                if self.cycle and (is_unwanted or self.conn.they_are_waiting_for_100_continue):
                    self.cycle.keep_alive = False
                if self.table.is_leaving:  # a client that is not told may send its next request before it notices
                    message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            elif not message.get("more_body") and self.conn.their_state is h11.SEND_BODY:
                ends_early = True
                message = {**message, "more_body": True}
            await send(message)

        await self._application(scope, receive, send_or_hold_the_end)
        if ends_early:
            while self.conn.their_state is h11.SEND_BODY and (await receive()).get("more_body"):
                pass
            await send({"type": "http.response.body"})

    def _note_progress(self, size_bytes: int) -> None:
        self._update_phase()
        if self.conn.their_state is h11.SEND_BODY:
            self._body_bytes += size_bytes
            is_wanted = self.conn.our_state is h11.SEND_RESPONSE  # a refused body earns nothing
            if self._body_bytes >= _PROGRESS_BYTES and is_wanted and self.table.phase(self) is Phase.BODY:
                self._body_bytes = 0
                self.table.enter(self, Phase.BODY)
        elif len(self.conn.trailing_data[0]) > _MAX_PIPELINED_BYTES:
            self.drop(DropReason.MEMORY_LIMIT)

    def _update_phase(self) -> None:
        if self.flow.write_paused:
            phase = Phase.UNREAD
        elif self.conn.their_state is h11.SEND_BODY:
            phase = Phase.BODY
        elif self.cycle and not self.cycle.response_complete:
            phase = Phase.ANSWERING
        elif self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]:
            phase = Phase.HEADERS
        else:
            phase = Phase.IDLE
        if self.table.phase(self) not in (None, phase):
            self.table.enter(self, phase)


def _refusal(status: int, message: str, path: str) -> bytes:
    body = pydantic_core.to_json(error_body(message, status, path=path))
    lines = [
        f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}",
        "content-type: application/json",
        f"content-length: {len(body)}",
        "connection: close",
    ]
    if status == 429:
        lines.append("retry-after: 1")
    return "\r\n".join([*lines, "", ""]).encode() + body
