"""The sums over some requests that have ended."""

import time
from collections import Counter

from moesaic.protos.admin_pb2 import DeploymentUsage, Percentiles
from moesaic.router.monitoring.durations import Durations
from moesaic.router.monitoring.ended_request import EndedRequest
from moesaic.router.monitoring.outcomes import ANSWERED, ERRORS, refusal_of

TOKEN_KINDS = ("prompt_tokens", "cached_tokens", "completion_tokens")


class Tally:
    """Outcomes, tokens and latencies. A request is added once, at its end, so a token costs nothing."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()  # by cause
        self.tokens: Counter[str] = Counter()  # by `TOKEN_KINDS`
        self.first_token = Durations()
        self.per_token = Durations()  # each request's mean
        self.whole = Durations()  # of the requests that were answered to their end

    def add(self, request: EndedRequest) -> None:
        self.outcomes[request.outcome] += 1
        if cause := refusal_of(request):
            self.refusals[cause] += 1
        _, admitted_s, first_token_s = request.phase_starts_s or (None, None, None)
        if admitted_s is None and not request.is_forwarded:
            return  # no worker has begun on its prompt
        for kind in TOKEN_KINDS:
            self.tokens[kind] += getattr(request.usage, kind)
        if first_token_s is None:
            return
        ended_s = request.generated_s or time.monotonic()
        self.first_token.add(first_token_s - request.arrived_s)
        gaps = request.usage.completion_tokens / request.answers - 1  # answers run side by side
        if gaps >= 1:
            self.per_token.add((ended_s - first_token_s) / gaps)
        if request.outcome in ANSWERED:
            self.whole.add(ended_s - request.arrived_s)

    def as_usage(self) -> DeploymentUsage:
        return DeploymentUsage(
            requests=self.outcomes.total(),
            errors=sum(self.outcomes[outcome] for outcome in ERRORS),
            prompt_tokens=self.tokens["prompt_tokens"],
            cached_tokens=self.tokens["cached_tokens"],
            completion_tokens=self.tokens["completion_tokens"],
            time_to_first_token=_percentiles(self.first_token),
            time_per_token=_percentiles(self.per_token),
        )


def _percentiles(durations: Durations) -> Percentiles | None:
    if not durations.counts:
        return None
    return Percentiles(p50_s=durations.quantile_s(0.5), p99_s=durations.quantile_s(0.99))
