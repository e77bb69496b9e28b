"""The Python client, in a blocking and an asyncio form.

    with Client() as client:
        for reply in client.stream([{"role": "user", "content": "Why is the sky blue?"}]):
            print(reply.text, end="")

A prompt is a text to continue, a list of chat messages, or a list of token ids.
"""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from typing import Any, Self, Unpack

import grpc

from moesaic.protos.admin_pb2 import StatusReply, StatusRequest, StopRequest
from moesaic.protos.admin_pb2_grpc import AdminStub
from moesaic.protos.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    UnavailableError,
)
from moesaic.protos.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    GenerateReply,
    GenerateRequest,
)
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.network import CHANNEL_OPTIONS
from moesaic.router.codes import from_status
from moesaic.router.requests import Prompt, SamplingOptions, build_request

__all__ = [
    "DEFAULT_ADDRESS",
    "FINISH_REASON_LENGTH",
    "FINISH_REASON_STOP",
    "AsyncClient",
    "Client",
    "DeadlineExceededError",
    "GenerateReply",
    "InvalidRequestError",
    "MoesaicError",
    "OverloadedError",
    "Prompt",
    "SamplingOptions",
    "StatusReply",
    "UnavailableError",
]

DEFAULT_ADDRESS = "127.0.0.1:50051"
_ADMIN_TIMEOUT_S = 10


class Client:
    """Threads may share one."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._inference, self._admin = InferenceStub(self._channel), AdminStub(self._channel)

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[SamplingOptions]
    ) -> Generator[GenerateReply, None, None]:
        """The replies as they come. Closing the generator, or dropping it, cancels the request."""
        return self._replies(build_request(prompt, sampling), timeout_s)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[SamplingOptions]
    ) -> GenerateReply:
        """The whole answer, as one reply."""
        return _joined(self._replies(_single(prompt, sampling), timeout_s))

    def status(self) -> StatusReply:
        with _typed_errors(self._address):
            reply: StatusReply = self._admin.Status(StatusRequest(), timeout=_ADMIN_TIMEOUT_S)
        return reply

    def stop(self) -> None:
        """Ask the cluster to shut down."""
        with _typed_errors(self._address):
            self._admin.Stop(StopRequest(), timeout=_ADMIN_TIMEOUT_S)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _replies(self, request: GenerateRequest, timeout_s: float | None) -> Generator[GenerateReply, None, None]:
        call = self._inference.Generate(request, timeout=timeout_s)
        try:
            with _typed_errors(self._address):
                yield from call
        finally:
            call.cancel()


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._inference, self._admin = InferenceStub(self._channel), AdminStub(self._channel)

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[SamplingOptions]
    ) -> AsyncGenerator[GenerateReply, None]:
        """The replies as they come. Closing the generator, or cancelling its task, cancels the request."""
        return self._replies(build_request(prompt, sampling), timeout_s)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[SamplingOptions]
    ) -> GenerateReply:
        """The whole answer, as one reply."""
        return _joined([reply async for reply in self._replies(_single(prompt, sampling), timeout_s)])

    async def status(self) -> StatusReply:
        with _typed_errors(self._address):
            reply: StatusReply = await self._admin.Status(StatusRequest(), timeout=_ADMIN_TIMEOUT_S)
        return reply

    async def stop(self) -> None:
        """Ask the cluster to shut down."""
        with _typed_errors(self._address):
            await self._admin.Stop(StopRequest(), timeout=_ADMIN_TIMEOUT_S)

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _replies(self, request: GenerateRequest, timeout_s: float | None) -> AsyncGenerator[GenerateReply, None]:
        call = self._inference.Generate(request, timeout=timeout_s)
        try:
            with _typed_errors(self._address):
                async for reply in call:
                    yield reply
        finally:
            call.cancel()


@contextlib.contextmanager
def _typed_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        status: Any = error
        details = status.details()
        if details.startswith("failed to connect"):
            details = f"no cluster answers at {address} ({details.rpartition(': ')[2]}): is 'moesaic serve' running?"
        raise from_status(status.code(), details) from error


def _single(prompt: Prompt, sampling: SamplingOptions) -> GenerateRequest:
    request = build_request(prompt, sampling)
    if request.sampling.n > 1:
        raise InvalidRequestError("generate returns one answer: for n above 1, use stream and each reply's index")
    return request


def _joined(replies: Iterable[GenerateReply]) -> GenerateReply:
    whole, texts = GenerateReply(), []
    for reply in replies:
        whole.MergeFrom(reply)
        texts.append(reply.text)
    whole.text = "".join(texts)
    return whole
