"""The Python client, in a blocking and an asyncio form.

    with Client() as client:
        for reply in client.stream([{"role": "user", "content": "Why is the sky blue?"}]):
            print(reply.text, end="")

A prompt is a text to continue, a list of chat messages, or a list of token ids.

`GenerateReply`, `ModelInfo` and `StatusReply` are protobuf messages, whose fields inference.proto and admin.proto
document. An answer's last reply has a `finish_reason`: `FINISH_REASON_STOP` at an end token or a stop string,
`FINISH_REASON_LENGTH` at the limit on tokens, or `FINISH_REASON_TOOL_CALLS` after complete tool calls. Every error is a
`MoesaicError`.
"""

import contextlib
import os
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, cast

import grpc

from moesaic.protos import admin_pb2
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.admin_pb2_grpc import AdminStub
from moesaic.protos.errors import (
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    PermissionDeniedError,
    UnavailableError,
)
from moesaic.protos.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    DescribeRequest,
    GenerateReply,
    GenerateRequest,
    ModelInfo,
    Tokens,
)
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CLIENT_OPTIONS
from moesaic.router.messages.build_request import Prompt, RequestOptions, build_request
from moesaic.router.messages.grpc_status import from_status
from moesaic.router.messages.join_replies import join_replies

__all__ = [
    "DEFAULT_ADDRESS",
    "FINISH_REASON_LENGTH",
    "FINISH_REASON_STOP",
    "FINISH_REASON_TOOL_CALLS",
    "AsyncClient",
    "AuthenticationError",
    "AutoscaleOptions",
    "Client",
    "DeadlineExceededError",
    "GenerateReply",
    "InvalidRequestError",
    "ModelInfo",
    "MoesaicError",
    "OverloadedError",
    "PermissionDeniedError",
    "Prompt",
    "RequestOptions",
    "StatusReply",
    "UnavailableError",
]

DEFAULT_ADDRESS = "127.0.0.1:50051"
"""The gRPC address of a cluster on this machine that has the default settings."""

_UNARY_TIMEOUT_S = 30


class AutoscaleOptions(TypedDict, total=False):
    """The keyword arguments of `Client.autoscale`.

    They are the fields of `AutoscaleRequest` in admin.proto. One that is absent or None is left as it is.
    """

    paused: bool | None
    attention_min: int | None
    attention_max: int | None
    attention_standby: int | None
    experts_min: int | None
    experts_max: int | None
    groups_min: int | None
    groups_max: int | None


class _Connection:
    """A channel to a router, with its stubs."""

    _grpc: Any  # the module that makes the channel

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: bool | str | os.PathLike[str] = False
    ) -> None:
        """`address` is the router's gRPC host and port. `api_key` is needed if the cluster has keys.

        `tls` is True to trust the system's certificate authorities, or the path of a file of certificates to trust.
        """
        self._address = address
        self._metadata = _metadata(api_key)
        if tls:
            self._channel = self._grpc.secure_channel(address, _credentials(tls), CLIENT_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, CLIENT_OPTIONS)
        self._inference = InferenceStub(self._channel)
        self._admin = AdminStub(self._channel)


class Client(_Connection):
    """A blocking client for a cluster's gRPC API. Threads may share one.

    It connects on first use. Use it as a context manager, or call `close`.
    """

    _grpc = grpc

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[RequestOptions]
    ) -> Generator[GenerateReply, None, None]:
        """Yield the replies as they come. Closing the generator, or dropping it, cancels the request."""
        return self._replies(build_request(prompt, options), timeout_s)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[RequestOptions]
    ) -> GenerateReply:
        """Wait for the whole answer, and return it as one reply. `timeout_s` limits the whole request."""
        return join_replies(self._replies(_single_answer_request(prompt, options), timeout_s))

    def tokenize(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> list[int]:
        """The token ids that the model would see for this prompt, after the chat template if it is a chat."""
        return list(self._call(self._inference.Tokenize, build_request(prompt, options)).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, with special tokens spelt out."""
        return str(self._call(self._inference.Detokenize, Tokens(token_ids=token_ids)).text)

    def describe(self) -> ModelInfo:
        """The served model's name and context length, and whether it has a chat template."""
        return cast(ModelInfo, self._call(self._inference.Describe, DescribeRequest()))

    def status(self) -> StatusReply:
        """The cluster's load, and the state of its workers."""
        return cast(StatusReply, self._call(self._admin.Status, admin_pb2.StatusRequest()))

    def trace(self, steps: int = 3, wait_s: float = 10) -> str:
        """The next steps of every worker, as JSON that Perfetto opens."""
        return str(self._call(self._admin.Trace, admin_pb2.TraceRequest(steps=steps, wait_s=wait_s), wait_s).json)

    def scale(self, *, attention: int | None = None, experts: int | None = None, groups: int | None = None) -> None:
        """Set the size of either pool, or the number of groups. It returns before workers have started or drained."""
        self._call(self._admin.Scale, admin_pb2.ScaleRequest(attention=attention, experts=experts, groups=groups))

    def autoscale(self, **changes: Unpack[AutoscaleOptions]) -> None:
        """Pause or resume the autoscaler, or change its bounds."""
        self._call(self._admin.Autoscale, admin_pb2.AutoscaleRequest(**cast(Any, changes)))

    def stop(self) -> None:
        """Ask the cluster to drain and shut down."""
        self._call(self._admin.Stop, admin_pb2.StopRequest())

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: Any, request: object, wait_s: float = 0) -> Any:
        with _typed_errors(self._address):
            return method(request, timeout=max(wait_s, 0) + _UNARY_TIMEOUT_S, metadata=self._metadata)

    def _replies(self, request: GenerateRequest, timeout_s: float | None) -> Generator[GenerateReply, None, None]:
        call = self._inference.Generate(request, timeout=timeout_s, metadata=self._metadata)
        try:
            with _typed_errors(self._address):
                yield from call
        finally:
            call.cancel()


class AsyncClient(_Connection):
    """An asyncio client for a cluster's gRPC API, with the same arguments and methods as `Client`.

    Create it inside the event loop that will use it.
    """

    _grpc = grpc.aio

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[RequestOptions]
    ) -> AsyncGenerator[GenerateReply, None]:
        """Yield the replies as they come. Closing the generator, or cancelling its task, cancels the request."""
        return self._replies(build_request(prompt, options), timeout_s)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[RequestOptions]
    ) -> GenerateReply:
        """Wait for the whole answer, and return it as one reply. `timeout_s` limits the whole request."""
        replies = self._replies(_single_answer_request(prompt, options), timeout_s)
        return join_replies([reply async for reply in replies])

    async def tokenize(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> list[int]:
        """The token ids that the model would see for this prompt, after the chat template if it is a chat."""
        return list((await self._call(self._inference.Tokenize, build_request(prompt, options))).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, with special tokens spelt out."""
        return str((await self._call(self._inference.Detokenize, Tokens(token_ids=token_ids))).text)

    async def describe(self) -> ModelInfo:
        """The served model's name and context length, and whether it has a chat template."""
        return cast(ModelInfo, await self._call(self._inference.Describe, DescribeRequest()))

    async def status(self) -> StatusReply:
        """The cluster's load, and the state of its workers."""
        return cast(StatusReply, await self._call(self._admin.Status, admin_pb2.StatusRequest()))

    async def trace(self, steps: int = 3, wait_s: float = 10) -> str:
        """The next steps of every worker, as JSON that Perfetto opens."""
        request = admin_pb2.TraceRequest(steps=steps, wait_s=wait_s)
        return str((await self._call(self._admin.Trace, request, wait_s)).json)

    async def scale(
        self, *, attention: int | None = None, experts: int | None = None, groups: int | None = None
    ) -> None:
        """Set the size of either pool, or the number of groups. It returns before workers have started or drained."""
        await self._call(self._admin.Scale, admin_pb2.ScaleRequest(attention=attention, experts=experts, groups=groups))

    async def autoscale(self, **changes: Unpack[AutoscaleOptions]) -> None:
        """Pause or resume the autoscaler, or change its bounds."""
        await self._call(self._admin.Autoscale, admin_pb2.AutoscaleRequest(**cast(Any, changes)))

    async def stop(self) -> None:
        """Ask the cluster to drain and shut down."""
        await self._call(self._admin.Stop, admin_pb2.StopRequest())

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: Any, request: object, wait_s: float = 0) -> Any:
        with _typed_errors(self._address):
            return await method(request, timeout=max(wait_s, 0) + _UNARY_TIMEOUT_S, metadata=self._metadata)

    async def _replies(self, request: GenerateRequest, timeout_s: float | None) -> AsyncGenerator[GenerateReply, None]:
        call = self._inference.Generate(request, timeout=timeout_s, metadata=self._metadata)
        try:
            with _typed_errors(self._address):
                async for reply in call:
                    yield reply
        finally:
            call.cancel()


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or "").strip()
    if not key:
        return ()
    if not (key.isascii() and key.isprintable()):
        raise AuthenticationError("the API key has characters that no key may have")
    return (("authorization", f"Bearer {key}"),)


def _credentials(tls: bool | str | os.PathLike[str]) -> grpc.ChannelCredentials:
    try:
        return grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())
    except OSError as error:
        raise MoesaicError(f"cannot read the certificates in {tls}: {error.strerror}") from None


@contextlib.contextmanager
def _typed_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        status: Any = error
        details = status.details()
        if address.startswith(("http://", "https://")) or "Expected SETTINGS frame" in details:
            details = f"{address} is not a gRPC address: give the HOST:PORT after 'gRPC on' in the output of 'serve'"
        elif details.startswith("failed to connect"):
            details = f"no cluster answers at {address} ({details.rpartition(': ')[2]}): is 'moesaic serve' running?"
        raise from_status(status.code(), details, tuple(status.trailing_metadata() or ())) from error


def _single_answer_request(prompt: Prompt, options: RequestOptions) -> GenerateRequest:
    request = build_request(prompt, options)
    if request.sampling.n > 1:
        raise InvalidRequestError("generate returns one answer: for n above 1, use stream and each reply's index")
    return request
