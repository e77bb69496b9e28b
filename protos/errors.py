"""Errors that a user can act on. Each carries one line that names the cause."""


class MoesaicError(Exception):
    """The base of every error that Moesaic raises on purpose."""

    request_id: str | None = None  # of the call, if a client got one back


class ConfigError(MoesaicError):
    """A setting is wrong, or asks for something that the machines cannot give."""


class CheckpointError(MoesaicError):
    """The model's files are missing, damaged or of a kind that is not supported."""


class InvalidRequestError(MoesaicError):
    """The request can never succeed as it stands (INVALID_ARGUMENT)."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the field at fault, where it is known


class ContextLengthError(InvalidRequestError):
    """The prompt and the answer together cannot fit the context."""


class AuthenticationError(MoesaicError):
    """The API key is missing or wrong (UNAUTHENTICATED)."""


class PermissionDeniedError(MoesaicError):
    """The call needs an admin key (PERMISSION_DENIED)."""


class OverloadedError(MoesaicError):
    """The queue is full, a rate limit is reached, or the client fell behind its stream (RESOURCE_EXHAUSTED)."""

    def __init__(self, message: str, retry_after_s: float = 1.0, limit: str = "") -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
        self.limit = limit  # which one was reached, for the router's metrics


class UnavailableError(MoesaicError):
    """The cluster cannot be reached, or lacks a worker that it needs (UNAVAILABLE)."""


class StrandedError(UnavailableError):
    """An attention worker cannot reach any expert worker for now. No client sees this error."""


class DeadlineExceededError(MoesaicError):
    """The caller's deadline passed (DEADLINE_EXCEEDED)."""
