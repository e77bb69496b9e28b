"""Errors that a user can act on. Each carries one line that names the cause."""


class MoesaicError(Exception):
    """The base of every error that Moesaic raises on purpose."""


class ConfigError(MoesaicError):
    """A setting is wrong, or asks for something that the machines cannot give."""


class CheckpointError(MoesaicError):
    """The model's files are missing, damaged or of a kind that is not supported."""


class InvalidRequestError(MoesaicError):
    """The request can never succeed as it stands (INVALID_ARGUMENT)."""


class OverloadedError(MoesaicError):
    """The queue is full, or the client fell too far behind its stream (RESOURCE_EXHAUSTED)."""


class UnavailableError(MoesaicError):
    """The cluster cannot be reached, or lacks a worker that it needs (UNAVAILABLE)."""


class DeadlineExceededError(MoesaicError):
    """The caller's deadline passed (DEADLINE_EXCEEDED)."""
