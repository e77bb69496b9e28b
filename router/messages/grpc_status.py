"""How Moesaic's errors travel over gRPC, in both directions."""

import math
from typing import TypeAlias

import grpc

from moesaic.protos import errors
from moesaic.router.messages.request_size import MAX_REQUEST_BYTES

_CODES: dict[type[errors.MoesaicError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_ERRORS = {code: error for error, code in _CODES.items()}
_MAX_DETAILS_LENGTH = 500  # details travel in a header, and a client drops an oversized one with its status
_RETRY_KEY = "grpc-retry-pushback-ms"  # gRPC's own retry policies honour it

# Clients tell these two messages of UNAVAILABLE apart: only after the second is it worth waiting for a router.
CLUSTER_IS_STOPPING = "the cluster is stopping"
ROUTER_IS_LEAVING = "this router is being replaced"

Metadata: TypeAlias = tuple[tuple[str, str], ...]


def to_status(error: errors.MoesaicError) -> tuple[grpc.StatusCode, str, Metadata]:
    hint: Metadata = ()
    if isinstance(error, errors.OverloadedError):
        hint = ((_RETRY_KEY, str(math.ceil(error.retry_after_s * 1000))),)
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL)
    return code, str(error)[:_MAX_DETAILS_LENGTH], hint


def from_status(code: grpc.StatusCode, details: str, trailers: Metadata) -> errors.MoesaicError:
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and (hint := dict(trailers).get(_RETRY_KEY)):
        return errors.OverloadedError(details, int(hint) / 1000)
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "message larger than max" in details:  # gRPC's own refusal
        return errors.InvalidRequestError(f"the request is too large: the limit is {MAX_REQUEST_BYTES:,} bytes")
    return _ERRORS[code](details) if code in _ERRORS else errors.MoesaicError(f"{code.name}: {details}")
