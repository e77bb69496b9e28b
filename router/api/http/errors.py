"""How Moesaic's errors look over HTTP."""

from typing import Any

from moesaic.protos import errors
from moesaic.router.messages.served_models import UnknownModelError


class BodyTooLargeError(errors.InvalidRequestError):
    """A request's body is larger than the limit."""


class UnsupportedEncodingError(errors.InvalidRequestError):
    """A request's body has a Content-Encoding that the router cannot expand."""


_STATUSES: dict[type[errors.MoesaicError], int] = {
    errors.InvalidRequestError: 400,
    errors.ContextLengthError: 400,
    errors.AuthenticationError: 401,
    errors.PermissionDeniedError: 403,
    UnknownModelError: 404,
    BodyTooLargeError: 413,
    UnsupportedEncodingError: 415,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES: dict[type, str] = {
    UnknownModelError: "model_not_found",
    errors.AuthenticationError: "invalid_api_key",
    errors.ContextLengthError: "context_length_exceeded",
}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 408: "timeout_error", 500: "api_error", 503: "overloaded_error"}
_MAX_MESSAGE_LENGTH = 1000


def http_status(error: errors.MoesaicError) -> int:
    return _STATUSES.get(type(error), 500)


def is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


def error_body(message: str, status: int, error: Exception | None = None, path: str = "") -> dict[str, Any]:
    """An error in the shape that clients of the path expect: Anthropic's, or else OpenAI's."""
    printable = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    if is_anthropic(path):
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": printable}}
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    param = getattr(error, "param", None)
    return {"error": {"message": printable, "type": kind, "param": param, "code": _CODES.get(type(error))}}
