"""One HTTP call: reading its body, sending its reply or its events, and noticing that its client has left."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import pydantic_core
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from moesaic.protos.errors import MoesaicError, OverloadedError
from moesaic.router.admission.auth import DEPLOYMENT_KEY, FORWARDED_KEY, REQUEST_ID_KEY, TRACEPARENT_KEY, Caller
from moesaic.router.admission.byte_budget import free_locals
from moesaic.router.api.http.connection import Connection
from moesaic.router.api.http.connection_table import DropReason
from moesaic.router.api.http.errors import error_body, http_status, is_anthropic
from moesaic.router.api.http.uploads import Upload
from moesaic.router.messages.checked import CheckedRequests

logger = logging.getLogger(__name__)

_SHORT_REPLY_BYTES = 16 << 10  # fits a socket's buffer, and is never refused
_WRITE_BYTES = 256 << 10  # a write waits while the client is behind, so little more than this is ever buffered


class Call:
    """One HTTP request and its response, as a route's handler sees them."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers = Headers(scope=scope)
        self.caller = Caller.of(
            self.headers.get(REQUEST_ID_KEY),
            _authorization(self.headers),
            FORWARDED_KEY in self.headers,
            traceparent=self.headers.get(TRACEPARENT_KEY, ""),
        )
        self.path_params: dict[str, str] = scope["path_params"]
        self.query: bytes = scope["query_string"]
        self.has_client_left = False
        self._deployment = ""  # the id of the one that answers, for the headers
        self._path: str = scope["path"]
        self._receive = receive
        self._send = send
        self._connection: Connection = scope["state"]["connection"]
        self._streaming = False
        self._watcher: asyncio.Task[None] | None = None

    async def read_body(self) -> bytes:
        """Read the whole body. From then on, the calling task is cancelled if the client leaves.

        The body counts against the router's memory limit until `note_start`, or until the call ends.
        """
        table = self._connection.table
        upload = Upload(self.headers, self._hold_body)
        try:
            more = True
            while more:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    self.has_client_left = True
                    raise asyncio.CancelledError
                await upload.add(message.get("body", b""))
                more = message.get("more_body", False)
            table.check_room_to_answer()
            body = upload.whole()
            table.bodies.hold(self, len(body))
        except BaseException:
            self._release_body()
            raise
        finally:
            upload.discard()
        self._watcher = asyncio.create_task(self._cancel_on_leaving(asyncio.current_task()))
        return body

    def note_start(self, deployment: str, checked: CheckedRequests) -> None:
        """Record which deployment has begun to answer, and free the request, which it no longer needs."""
        self._deployment = deployment
        checked.discard()
        self._release_body()

    async def reply(self, value: object, status: int = 200, **headers: str) -> None:
        await self.reply_in_pieces([pydantic_core.to_json(value)], status, **headers)

    async def reply_in_pieces(self, pieces: Sequence[bytes], status: int = 200, **headers: str) -> None:
        """Send encoded JSON, and let other calls run in between. If there is no room for it, nothing is sent."""
        size_bytes = sum(map(len, pieces))
        if size_bytes > _SHORT_REPLY_BYTES:
            self._connection.table.replies.hold(self, size_bytes, self._drop)
        await self._start(status, content_type="application/json", content_length=str(size_bytes), **headers)
        if size_bytes <= _SHORT_REPLY_BYTES:
            await self._end(b"".join(pieces))
            return
        for piece in pieces:
            for start in range(0, len(piece), _WRITE_BYTES):
                await self._write(piece[start : start + _WRITE_BYTES])
                await asyncio.sleep(0)
        await self._end(b"")

    async def start_events(self) -> None:
        self._streaming = True
        await self._start(200, content_type="text/event-stream", cache_control="no-cache", x_accel_buffering="no")

    async def event(self, value: object) -> None:
        """Send one event of a stream. Bytes are taken as JSON that is already encoded, on one line."""
        await self._write(_event(value))

    async def end_events(self) -> None:
        await self._end(b"data: [DONE]\n\n")

    async def named_events(self, events: Iterable[Mapping[str, Any]], is_last: bool = False) -> None:
        """Send events that are named after their `type`. A stream of these ends without `[DONE]`."""
        encoded = b"".join(map(_named_event, events))
        if is_last:
            await self._end(encoded)
        elif encoded:
            await self._write(encoded)

    async def fail(self, error: MoesaicError) -> None:
        status = http_status(error)
        body = error_body(str(error), status, error, self._path)
        if self._streaming:  # a client would take a stream that merely closes to be complete
            await self._end(_named_event(body) if is_anthropic(self._path) else _event(body))
        elif isinstance(error, OverloadedError):
            seconds, milliseconds = (str(math.ceil(error.retry_after_s * unit)) for unit in (1, 1000))
            await self.reply(body, status, retry_after=seconds, retry_after_ms=milliseconds)
        else:
            await self.reply(body, status)

    def close(self) -> None:
        self._stop_watching()
        self._release_body()
        self._connection.table.replies.release(self)

    def _hold_body(self, size_bytes: int) -> None:
        table = self._connection.table
        if not table.phase(self._connection):  # it has closed, so its partial body must not evict other clients
            self.has_client_left = True
            raise asyncio.CancelledError
        table.bodies.hold(self, size_bytes, self._drop)

    def _release_body(self) -> None:
        self._connection.table.bodies.release(self)

    def _drop(self) -> None:
        self._connection.drop(DropReason.MEMORY_LIMIT)

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._watcher = None  # it refers back, and only a collection would free the cycle

    async def _start(self, status: int, **headers: str) -> None:
        fields = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        fields.append((REQUEST_ID_KEY.encode(), self.caller.request_id.encode()))
        if self._deployment:
            fields.append((DEPLOYMENT_KEY.encode(), quote(self._deployment, safe="/@:").encode()))
        if is_anthropic(self._path):
            fields.append((b"request-id", self.caller.request_id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": fields})

    async def _write(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _end(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})
        self._stop_watching()

    async def _cancel_on_leaving(self, task: "asyncio.Task[Any] | None") -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.has_client_left = True
        if task:
            task.cancel()


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % (value if isinstance(value, bytes) else pydantic_core.to_json(value))


def _named_event(value: Mapping[str, Any]) -> bytes:
    return b"event: %b\n%b" % (value["type"].encode(), _event(value))


def _authorization(headers: Headers) -> str:
    """The Authorization header, or its equivalent for Anthropic's `x-api-key`. A bearer token takes precedence."""
    authorization = headers.get("authorization", "")
    has_token = authorization.lower().startswith("bearer ")
    return f"Bearer {headers['x-api-key']}" if "x-api-key" in headers and not has_token else authorization


class Endpoint:
    """An ASGI application around a function that answers a `Call`."""

    def __init__(self, answer: Callable[[Call], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(scope, receive, send)
        try:
            try:
                await self._answer(call)
            except MoesaicError as error:
                free_locals(error)
                await call.fail(error)
            except Exception as error:
                logger.exception("Request %s has failed", call.caller.request_id)
                await call.fail(MoesaicError(f"internal error ({type(error).__name__}): see the router's log"))
        except asyncio.CancelledError as error:
            free_locals(error)
            if not call.has_client_left:
                raise
        finally:
            call.close()
