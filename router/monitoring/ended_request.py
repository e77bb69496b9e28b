"""What is recorded about a request that has ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from moesaic.protos.inference_pb2 import Usage


@dataclass(frozen=True, kw_only=True)
class EndedRequest:
    """What spans and metrics may say about a request. It has no error message, since one can quote the prompt."""

    traceparent: str
    request_id: str
    tenant: str
    outcome: str
    arrived_s: float  # this and the other times are monotonic
    model: str | None  # None if the request was refused
    deployment: str | None  # its id. None if the request was refused before it had one, or has left the cluster.
    usage: Usage
    is_forwarded: bool
    phase_starts_s: Sequence[float | None]  # None for a phase that it did not reach; empty if it never queued here
    generated_s: float | None  # when its last phase ended, unless that is now
    answers: int = 1
    cause: str = ""  # of a refusal, if it is more exact than the outcome
