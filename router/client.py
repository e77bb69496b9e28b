"""The Python client, in a blocking and an asyncio form.

    with Client() as client:
        for reply in client.stream([{"role": "user", "content": "Why is the sky blue?"}]):
            print(reply.text, end="")

A prompt is a text to continue, a list of chat messages, or a list of token ids.

`GenerateReply`, `TokenLogprob`, `ModelInfo` and `StatusReply` are protobuf messages, whose fields inference.proto and
admin.proto document. An answer's last reply has a `finish_reason`: `FINISH_REASON_STOP` at an end token or a stop
string, `FINISH_REASON_LENGTH` at the limit on tokens, or `FINISH_REASON_TOOL_CALLS` after complete tool calls. Every
error is a `MoesaicError`.

All that this module imports must be listed in deploy/client/pyproject.toml, which packages the client alone.
"""

from moesaic.protos.admin_pb2 import StatusReply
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
    GenerateReply,
    ModelInfo,
    TokenLogprob,
)
from moesaic.router.clients.answers import routed_experts
from moesaic.router.clients.asynchronous import AsyncClient
from moesaic.router.clients.blocking import Client
from moesaic.router.clients.connection import DEFAULT_ADDRESS
from moesaic.router.clients.options import AutoscaleOptions, GenerateOptions
from moesaic.router.messages.build_request import Prompt, RequestOptions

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
    "GenerateOptions",
    "GenerateReply",
    "InvalidRequestError",
    "ModelInfo",
    "MoesaicError",
    "OverloadedError",
    "PermissionDeniedError",
    "Prompt",
    "RequestOptions",
    "StatusReply",
    "TokenLogprob",
    "UnavailableError",
    "routed_experts",
]
