"""Bounds the memory of gRPC's request messages, and of its whole replies.

gRPC reads every call's message at once, and tells its size only when all of it is in memory. So each handler is wrapped
in one that takes a stream, which looks the same to clients and reads only when its turn comes. Until then, HTTP/2's
flow control holds the client to `WINDOW_BYTES`.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import CollectorRegistry, Counter

from moesaic.protos.errors import DeadlineExceededError, InvalidRequestError, MoesaicError
from moesaic.router.admission.byte_budget import MAX_HELD_REPLY_BYTES, MAX_HELD_REQUEST_BYTES, ByteBudget, free_locals
from moesaic.router.api.grpc.read_turns import ReadTurns
from moesaic.router.messages.grpc_status import to_status

WINDOW_BYTES = 64 << 10
MESSAGE_TIMEOUT_S = 120.0

_INFERENCE = "/moesaic.v1.Inference/"
_OWN_SERVICES = "/moesaic.v1."
_WITH_SETTINGS = ("/moesaic.v1.Admin/Deploy", "/moesaic.v1.Admin/Reload")
_MAX_SETTINGS_BYTES = 64 << 10
_MAX_SHORT_BYTES = 4096  # of any other message. What is this short is never refused for lack of room.

_release: ContextVar[Callable[[], None]] = ContextVar("release")


def release_message() -> None:
    """Stop counting the current call's message, for a handler that runs on after it has parsed and dropped it."""
    _release.get()()


class MessageLimiter(grpc.aio.ServerInterceptor):
    """An interceptor that limits the memory and the time that each call's messages may take."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._open_calls: set[object] = set()  # of Inference and Admin. A watch of the router's health never ends.
        self._call_ended = asyncio.Event()
        self._turns = ReadTurns()
        self._messages = ByteBudget(MAX_HELD_REQUEST_BYTES, "request messages")
        self._replies = ByteBudget(MAX_HELD_REPLY_BYTES, "unread replies")
        self._dropped = Counter(
            "moesaic_grpc_calls_dropped", "gRPC calls with a late or bad message, or no room.", registry=registry
        )

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if not (handler := await continuation(details)):
            return None

        async def serve(unread: object, context: Any) -> None:
            holder = object()
            if details.method.startswith(_OWN_SERVICES):
                self._open_calls.add(holder)
            _release.set(lambda: self._messages.release(holder))
            try:
                await self._serve(handler, self._requests(details.method, handler, context, holder), context, holder)
            except MoesaicError as error:
                free_locals(error)
                self._dropped.inc()
                await context.abort(*to_status(error))
            except BaseException as error:
                free_locals(error)
                raise
            finally:
                self._open_calls.discard(holder)
                self._call_ended.set()
                self._messages.release(holder)
                self._replies.release(holder)

        serializer = handler.response_serializer if handler.response_streaming else None
        return grpc.stream_stream_rpc_method_handler(serve, response_serializer=serializer)

    async def wait_until_idle(self) -> None:
        while self._open_calls:
            self._call_ended.clear()
            await self._call_ended.wait()

    async def _serve(self, handler: Any, requests: AsyncIterator[Any], context: Any, holder: object) -> None:
        function = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        # No variable here refers to the message, so the handler can free it.
        running = function(requests if handler.request_streaming else await _only(requests), context)
        if inspect.isasyncgen(running):
            async with contextlib.aclosing(running):
                async for reply in running:
                    await _write(context, reply)
        elif handler.response_streaming:
            await running
        else:
            data = (handler.response_serializer or bytes)(await running)
            self._messages.release(holder)
            if len(data) > _MAX_SHORT_BYTES:
                self._replies.hold(holder, len(data))
            await _write(context, data)

    async def _requests(self, method: str, handler: Any, context: Any, holder: object) -> AsyncIterator[Any]:
        while (data := await self._read(context)) is not grpc.aio.EOF:
            if method.startswith(_INFERENCE):
                self._messages.hold(holder, len(data))
            elif len(data) > (most := _MAX_SETTINGS_BYTES if method in _WITH_SETTINGS else _MAX_SHORT_BYTES):
                raise InvalidRequestError(f"the message is larger than the limit of {most:,} bytes")
            yield _parse(handler, data)

    async def _read(self, context: Any) -> Any:
        try:
            async with asyncio.timeout(MESSAGE_TIMEOUT_S), self._turns.take():
                return await context.read()
        except TimeoutError:
            raise DeadlineExceededError(f"the request's message did not arrive in {MESSAGE_TIMEOUT_S:g} s") from None


def _parse(handler: Any, data: bytes) -> Any:
    try:
        return handler.request_deserializer(data) if handler.request_deserializer else data
    except DecodeError:
        raise InvalidRequestError("the message is not valid protobuf of the call's type") from None


async def _only(requests: Any) -> Any:
    async with contextlib.aclosing(requests):
        async for request in requests:
            return request
    raise InvalidRequestError("the call has no request message")


async def _write(context: Any, reply: object) -> None:
    try:
        await context.write(reply)
    except grpc.aio.BaseError:  # the client has left, and the write noticed before the call was cancelled
        raise asyncio.CancelledError from None
