"""One HTTP call: its bounded body, its reply or event stream, its errors, and its client's leaving."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import pydantic_core
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from moesaic.protos.errors import (
    AuthenticationError,
    ContextLengthError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    PermissionDeniedError,
    UnavailableError,
)
from moesaic.router.access import REQUEST_ID_KEY, Caller
from moesaic.router.validation import MAX_REQUEST_BYTES

logger = logging.getLogger(__name__)


class UnknownModelError(InvalidRequestError):
    pass


class BodyTooLargeError(InvalidRequestError):
    pass


_STATUSES: dict[type[MoesaicError], int] = {
    InvalidRequestError: 400,
    ContextLengthError: 400,
    AuthenticationError: 401,
    PermissionDeniedError: 403,
    UnknownModelError: 404,
    BodyTooLargeError: 413,
    OverloadedError: 429,
    UnavailableError: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {
    UnknownModelError: "model_not_found",
    AuthenticationError: "invalid_api_key",
    ContextLengthError: "context_length_exceeded",
}
_MAX_MESSAGE_LENGTH = 1000


def http_status(error: MoesaicError) -> int:
    return _STATUSES.get(type(error), 500)


def error_body(message: str, status: int, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    printable = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    return {"error": {"message": printable, "type": kind, "param": param, "code": code}}


class Call:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._headers = Headers(scope=scope)
        self.caller = Caller.of(self._headers.get(REQUEST_ID_KEY), self._headers.get("authorization"))
        self.path_params: dict[str, str] = scope["path_params"]
        self.left = False
        self._receive, self._send = receive, send
        self._streaming = False
        self._watcher: asyncio.Task[None] | None = None

    async def read_body(self) -> bytes:
        """From here on, the calling task is cancelled if the client leaves."""
        too_large = BodyTooLargeError(f"the body is larger than the limit of {MAX_REQUEST_BYTES:,} bytes")
        if int(self._headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            raise too_large
        body, more = bytearray(), True
        while more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self.left = True
                raise asyncio.CancelledError
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large
        self._watcher = asyncio.create_task(self._cancel_on_leaving(asyncio.current_task()))
        return bytes(body)

    async def reply(self, value: object, status: int = 200, **headers: str) -> None:
        body = pydantic_core.to_json(value)
        await self._start(status, content_type="application/json", content_length=str(len(body)), **headers)
        await self._end(body)

    async def reply_in_pieces(self, pieces: Sequence[bytes]) -> None:
        """Sends a JSON reply that is already encoded. Other calls run between its pieces."""
        await self._start(200, content_type="application/json", content_length=str(sum(map(len, pieces))))
        for piece in pieces:
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
        await self._end(b"")

    async def start_events(self) -> None:
        self._streaming = True
        await self._start(200, content_type="text/event-stream", cache_control="no-cache", x_accel_buffering="no")

    async def event(self, value: object) -> None:
        """Sends one event of a stream. Bytes are taken as JSON that is already encoded, on one line."""
        await self._send({"type": "http.response.body", "body": _event(value), "more_body": True})

    async def end_events(self) -> None:
        await self._end(b"data: [DONE]\n\n")

    async def fail(self, error: MoesaicError) -> None:
        status = http_status(error)
        body = error_body(str(error), status, getattr(error, "param", None), _CODES.get(type(error)))
        if self._streaming:  # clients take a stream that merely closes for a whole one
            await self._end(_event(body))
        elif isinstance(error, OverloadedError):
            seconds, milliseconds = (str(math.ceil(error.retry_after_s * unit)) for unit in (1, 1000))
            await self.reply(body, status, retry_after=seconds, retry_after_ms=milliseconds)
        else:
            await self.reply(body, status)

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _start(self, status: int, **headers: str) -> None:
        fields = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        fields.append((REQUEST_ID_KEY.encode(), self.caller.request_id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": fields})

    async def _end(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})
        self.stop_watching()

    async def _cancel_on_leaving(self, task: "asyncio.Task[Any] | None") -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.left = True
        if task:
            task.cancel()


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % (value if isinstance(value, bytes) else pydantic_core.to_json(value))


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
                await call.fail(error)
            except Exception as error:
                logger.exception("Request %s has failed", call.caller.request_id)
                await call.fail(MoesaicError(f"internal error ({type(error).__name__}): see the router's log"))
        except asyncio.CancelledError:
            if not call.left:
                raise
        finally:
            call.stop_watching()
