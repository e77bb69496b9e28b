"""How Moesaic's errors travel over gRPC, in both directions."""

import math
from typing import TypeAlias

import grpc

from moesaic.protos.errors import (
    AuthenticationError,
    ContextLengthError,
    DeadlineExceededError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    PermissionDeniedError,
    UnavailableError,
)
from moesaic.router.messages.validation import MAX_REQUEST_BYTES

_CODES: dict[type[MoesaicError], grpc.StatusCode] = {
    ContextLengthError: grpc.StatusCode.INVALID_ARGUMENT,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_ERRORS = {code: error for error, code in _CODES.items()}
_MAX_DETAILS_LENGTH = 500  # details travel in a header, and a client drops an oversized one with its status
_RETRY_KEY = "grpc-retry-pushback-ms"  # gRPC's own retry policies honour it

Metadata: TypeAlias = tuple[tuple[str, str], ...]


def to_status(error: MoesaicError) -> tuple[grpc.StatusCode, str, Metadata]:
    hint = ((_RETRY_KEY, str(math.ceil(error.retry_after_s * 1000))),) if isinstance(error, OverloadedError) else ()
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error)[:_MAX_DETAILS_LENGTH], hint


def from_status(code: grpc.StatusCode, details: str, trailers: Metadata) -> MoesaicError:
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and (hint := dict(trailers).get(_RETRY_KEY)):
        return OverloadedError(details, int(hint) / 1000)
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "message larger than max" in details:  # gRPC's own refusal
        return InvalidRequestError(f"the request is too large: the limit is {MAX_REQUEST_BYTES:,} bytes")
    return _ERRORS[code](details) if code in _ERRORS else MoesaicError(f"{code.name}: {details}")
