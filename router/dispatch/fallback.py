"""Passing new requests to another cluster while this one cannot serve."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable

import grpc

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.protos.errors import OverloadedError, UnavailableError
from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, GenerateReply, GenerateRequest, Usage
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CLIENT_OPTIONS
from moesaic.router.admission.auth import FORWARDED_KEY, REQUEST_ID_KEY, TRACEPARENT_KEY, Caller
from moesaic.router.messages.grpc_status import from_status

_ADMISSION_TIMEOUT_S = 10
_OPTIONS = (
    *CLIENT_OPTIONS,
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.min_reconnect_backoff_ms", 2000),  # which also bounds a connection's set-up
)


class Forwarded:
    """A request that the fallback cluster answers. It has the same interface as a `Generation`."""

    def __init__(
        self, first: GenerateReply, rest: AsyncIterator[GenerateReply], charge: Callable[[int], object]
    ) -> None:
        self.model = first.model
        self.system_fingerprint = first.system_fingerprint
        self.usage = Usage()
        self.outcome = "stop"
        self._first = first
        self._rest = rest
        self._charge = charge

    async def replies(self) -> AsyncIterator[GenerateReply]:
        yield self._count_usage(self._first)
        async for reply in self._rest:
            yield self._count_usage(reply)

    def _count_usage(self, reply: GenerateReply) -> GenerateReply:
        self._charge(len(reply.token_ids) + reply.usage.prompt_tokens)
        self.usage.MergeFrom(reply.usage)
        if reply.finish_reason == FINISH_REASON_LENGTH:
            self.outcome = "length"
        return reply


class Fallback:
    """A connection to the other cluster."""

    def __init__(self, settings: FallbackSettings) -> None:
        address = str(settings.address)
        self._error_start = f"this cluster cannot serve now, and its fallback at {address}"
        self._metadata = [(FORWARDED_KEY, "1")]
        if settings.api_key:
            self._metadata.append(("authorization", f"Bearer {settings.api_key}"))
        if settings.tls:
            trusted = None if settings.tls is True else settings.tls.read_bytes()
            self._channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(trusted), _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address, _OPTIONS)

    @contextlib.asynccontextmanager
    async def generate(
        self, request: GenerateRequest, caller: Caller, charge: Callable[[int], object]
    ) -> AsyncIterator[Forwarded]:
        metadata = (*self._metadata, (REQUEST_ID_KEY, caller.request_id), (TRACEPARENT_KEY, caller.traceparent))
        call = InferenceStub(self._channel).Generate(request, metadata=metadata)

        try:
            try:
                await asyncio.wait_for(call.initial_metadata(), _ADMISSION_TIMEOUT_S)
            except TimeoutError:
                raise UnavailableError(f"{self._error_start} is silent") from None
            replies = self._replies(call)
            yield Forwarded(await anext(replies), replies, charge)
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close(None)

    async def _replies(self, call: AsyncIterable[GenerateReply]) -> AsyncIterator[GenerateReply]:
        try:
            async for reply in call:
                yield reply
        except grpc.aio.AioRpcError as error:
            # The fallback's own limits and keys are not our client's fault, so it gets an error that it may retry.
            cause = from_status(error.code(), error.details() or "", ())
            kind = OverloadedError if isinstance(cause, OverloadedError) else UnavailableError
            raise kind(f"{self._error_start} says: {cause}") from None
