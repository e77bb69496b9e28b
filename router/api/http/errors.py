"""How Moesaic's errors look over HTTP."""

from typing import Any

from moesaic.protos.errors import (
    AuthenticationError,
    ContextLengthError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    PermissionDeniedError,
    UnavailableError,
)
from moesaic.router.messages.served_models import UnknownModelError


class BodyTooLargeError(InvalidRequestError):
    """A request's body is larger than the limit."""


class UnsupportedEncodingError(InvalidRequestError):
    """A request's body has a Content-Encoding that the router cannot expand."""


_STATUSES: dict[type[MoesaicError], int] = {
    InvalidRequestError: 400,
    ContextLengthError: 400,
    AuthenticationError: 401,
    PermissionDeniedError: 403,
    UnknownModelError: 404,
    BodyTooLargeError: 413,
    UnsupportedEncodingError: 415,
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


def error_code(error: MoesaicError) -> str | None:
    return _CODES.get(type(error))


def error_body(message: str, status: int, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    printable = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    return {"error": {"message": printable, "type": kind, "param": param, "code": code}}
