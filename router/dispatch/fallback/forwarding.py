"""The router's side of a fallback, which is the same whatever answers."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Protocol

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, GenerateReply, GenerateRequest, Usage
from moesaic.router.admission.auth import Caller
from moesaic.router.dispatch.fallback.other_cluster import OtherCluster


class Forwarded:
    """A request that the fallback answers. It has the same interface as a `Generation`."""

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
        self._charged_tokens = 0

    async def replies(self) -> AsyncIterator[GenerateReply]:
        yield self._count_usage(self._first)
        async for reply in self._rest:
            yield self._count_usage(reply)

    def _count_usage(self, reply: GenerateReply) -> GenerateReply:
        """A reply without token ids is charged as one token, until the last reply gives the true count."""
        tokens = len(reply.token_ids) or 1
        if reply.HasField("usage"):
            tokens = reply.usage.prompt_tokens + reply.usage.completion_tokens - self._charged_tokens
            self.usage.MergeFrom(reply.usage)
        self._charge(tokens)
        self._charged_tokens += tokens
        if reply.finish_reason == FINISH_REASON_LENGTH:
            self.outcome = "length"
        return reply


class _Answerer(Protocol):
    def replies(self, request: GenerateRequest, caller: Caller) -> AsyncGenerator[GenerateReply]:
        """Yield at least one reply, or raise `UnavailableError` or `OverloadedError`. Closing it cancels the call."""

    async def close(self) -> None: ...


class Fallback:
    """A connection to the fallback. The settings must have an address or a URL."""

    def __init__(self, settings: FallbackSettings) -> None:
        self._answerer: _Answerer
        if settings.url:
            from moesaic.router.dispatch.fallback.other_server import OtherServer  # aiohttp is loaded only if used

            self._answerer = OtherServer(settings)
        else:
            self._answerer = OtherCluster(settings)

    @contextlib.asynccontextmanager
    async def generate(
        self, request: GenerateRequest, caller: Caller, charge: Callable[[int], object]
    ) -> AsyncIterator[Forwarded]:
        async with contextlib.aclosing(self._answerer.replies(request, caller)) as replies:
            yield Forwarded(await anext(replies), replies, charge)

    async def close(self) -> None:
        await self._answerer.close()
