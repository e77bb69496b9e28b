"""The fixed words for how a request ends. Metrics take their labels from here, and never from an error's message."""

from moesaic.protos.errors import ContextLengthError, OverloadedError
from moesaic.router.messages.served_models import UnknownModelError
from moesaic.router.monitoring.ended_request import EndedRequest

OUTCOMES = ("stop", "length", "cancelled", "invalid", "unauthenticated", "overloaded", "unavailable", "error")
ANSWERED = ("stop", "length")  # the outcomes of a request that was answered to its end
ERRORS = ("unavailable", "error")  # the outcomes for which the cluster is to blame

# For each outcome that is a refusal: its causes. The first stands for any that has no name of its own.
_CAUSES = {
    "unauthenticated": ("api_key",),
    "invalid": ("bad_request", "unknown_model", "context_length"),
    "overloaded": ("other_limit", "queue_full", "requests_per_minute", "tokens_per_minute", "slow_reader"),
}
CAUSES = tuple(cause for causes in _CAUSES.values() for cause in causes)


def cause_of(error: BaseException | None) -> str:
    """What `EndedRequest.cause` should be for a request that ended with this error."""
    if isinstance(error, ContextLengthError):
        return "context_length"
    if isinstance(error, UnknownModelError):
        return "unknown_model"
    if isinstance(error, OverloadedError):
        return error.limit
    return ""


def refusal_of(request: EndedRequest) -> str | None:
    """One of `CAUSES`, or None if the request was not refused."""
    if causes := _CAUSES.get(request.outcome):
        return request.cause if request.cause in causes else causes[0]
    return None
