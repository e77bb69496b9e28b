"""How Moesaic's errors travel over gRPC, in both directions."""

import grpc

from moesaic.protos.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    UnavailableError,
)

_CODES: dict[type[MoesaicError], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_ERRORS = {code: error for error, code in _CODES.items()}
_MAX_DETAILS_LENGTH = 500  # details travel in a header, and a client drops an oversized one with its status


def to_status(error: MoesaicError) -> tuple[grpc.StatusCode, str]:
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error)[:_MAX_DETAILS_LENGTH]


def from_status(code: grpc.StatusCode, details: str) -> MoesaicError:
    return _ERRORS[code](details) if code in _ERRORS else MoesaicError(f"{code.name}: {details}")
