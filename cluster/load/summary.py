"""The figures of a run, in the form that `--json` prints."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from moesaic.cluster.load.runner import Run
from moesaic.cluster.load.server import OUT_OF_FILES, Outcome
from moesaic.protos.wording import counted

Json: TypeAlias = dict[str, Any]

UNNAMED = "(unnamed)"
MOST_DEPLOYMENTS = 8

_MOST_CAUSES = 10
_LATE_MS = 50  # at the 99th percentile
_BUSY_SHARE = 0.85  # of one core, which is all that this client can use


def _first_token_ms(outcome: Outcome) -> float | None:
    return None if outcome.first_s is None else (outcome.first_s - outcome.due_s) * 1000


def _per_token_ms(outcome: Outcome) -> float | None:
    gaps = outcome.output_tokens / max(1, outcome.answers) - 1
    return None if outcome.first_s is None or gaps <= 0 else (outcome.last_s - outcome.first_s) / gaps * 1000


# Each gives None for a request that has no such latency, as an answer of one token has no time per token.
LATENCIES_MS: dict[str, Callable[[Outcome], float | None]] = {
    "ttft_ms": _first_token_ms,
    "tpot_ms": _per_token_ms,
    "longest_pause_ms": lambda outcome: outcome.longest_pause_s * 1000,
    "e2e_ms": lambda outcome: (outcome.last_s - outcome.due_s) * 1000,
}


def summarize(run: Run, targets_ms: dict[str, float]) -> Json:
    """`targets_ms` has the most that a request may take, under keys of `LATENCIES_MS`."""
    duration_s = run.end_s - run.start_s
    client = {
        "send_delay_ms": _percentiles(delay_s * 1000 for delay_s in run.send_delays_s),
        "timer_delay_ms": _percentiles(delay_s * 1000 for delay_s in run.tick_delays_s),
        "cpu_share": round(run.cpu_s / duration_s, 3),
        "held_requests": run.held,
    }
    shortfall = _shortfall(run, client)
    return {
        "url": run.url,
        "model": run.model,
        "duration_s": round(duration_s, 3),
        "interrupted": run.is_interrupted,
        "targets": targets_ms,
        "all": _figures(run.outcomes, duration_s, targets_ms),
        "deployments": {
            name: _figures(outcomes, duration_s, targets_ms) for name, outcomes in by_deployment(run.outcomes).items()
        },
        "client": client | {"kept_up": not shortfall},
        "warnings": list(_warnings(run, shortfall)),
    }


def by_deployment(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    """Group by the deployment's header, or else by the fingerprint. It is empty if nothing tells replies apart."""
    fingerprints = {outcome.fingerprint for outcome in outcomes} - {None}
    if len(fingerprints) < 2 and not any(outcome.deployment for outcome in outcomes):
        return {}
    names = [outcome.deployment or outcome.fingerprint or UNNAMED for outcome in outcomes]
    largest = dict(Counter(names).most_common(MOST_DEPLOYMENTS))
    groups = defaultdict(list)
    for name, outcome in zip(names, outcomes, strict=True):
        groups[name if name in largest else "(others)"].append(outcome)
    return dict(sorted(groups.items(), key=lambda group: (group[0].startswith("("), group[0])))


def latencies_ms(outcomes: Iterable[Outcome], name: str) -> list[float]:
    """Those of the requests that succeeded."""
    values = (LATENCIES_MS[name](outcome) for outcome in outcomes if not outcome.error)
    return [value for value in values if value is not None]


def _figures(outcomes: Sequence[Outcome], duration_s: float, targets_ms: dict[str, float]) -> Json:
    served = [outcome for outcome in outcomes if not outcome.error]
    in_time = [o for o in served if all((LATENCIES_MS[name](o) or 0) <= most for name, most in targets_ms.items())]
    return {
        "requests": len(outcomes),
        "failed": len(outcomes) - len(served),
        "errors": _causes(outcomes),
        "prompt_tokens": _total(outcome.prompt_tokens for outcome in served),
        "cached_tokens": _total(outcome.cached_tokens for outcome in served),
        "output_tokens": sum(outcome.output_tokens for outcome in served),
        **_rates(served, duration_s),
        "within_targets": {"share": round(len(in_time) / len(outcomes), 6), **_rates(in_time, duration_s)},
        **{name: _percentiles(latencies_ms(served, name)) for name in LATENCIES_MS},
    }


def _rates(outcomes: Sequence[Outcome], duration_s: float) -> Json:
    return {
        "requests_per_s": round(len(outcomes) / duration_s, 4),
        "output_tokens_per_s": round(sum(outcome.output_tokens for outcome in outcomes) / duration_s, 4),
    }


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _percentiles(values: Iterable[float]) -> dict[str, float] | None:
    array = np.fromiter(values, float)
    if not array.size:
        return None
    figures = {f"p{rank}": np.percentile(array, rank) for rank in (50, 90, 99)}
    return {
        name: round(float(value), 3) for name, value in (figures | {"max": array.max(), "mean": array.mean()}).items()
    }


def _causes(outcomes: Sequence[Outcome]) -> dict[str, int]:
    """Count the errors. Messages that differ only in their numbers and ids are one cause, shown by its first."""
    examples: dict[tuple[int | None, str], str] = {}
    counts: Counter[str] = Counter()
    for outcome in outcomes:
        if outcome.error:
            counts[examples.setdefault((outcome.status, re.sub(r"\S*\d\S*", "", outcome.error)), outcome.error)] += 1
    causes = dict(counts.most_common(_MOST_CAUSES))
    others = counts.total() - sum(causes.values())
    return causes | {"other causes": others} if others else causes


def _shortfall(run: Run, client: Json) -> str | None:
    """The sign, if any, that this process and not the server set the pace."""
    if any(outcome.error == OUT_OF_FILES for outcome in run.outcomes):
        return "it ran out of files or ports for connections"
    for name, what in (("send_delay_ms", "sent requests"), ("timer_delay_ms", "read replies")):
        if client[name] and client[name]["p99"] > _LATE_MS:
            return f"it {what} up to {client[name]['max']:,.0f} ms late"
    if client["cpu_share"] > _BUSY_SHARE:
        return f"it was busy for {client['cpu_share']:.0%} of the time"
    return None


def _warnings(run: Run, shortfall: str | None) -> Iterable[str]:
    served = [outcome for outcome in run.outcomes if not outcome.error]
    if run.is_interrupted:
        yield "the run was interrupted, and the requests that were still running are left out"
    if shortfall:
        yield f"this client could not keep up ({shortfall}), so the server may be faster than these figures say"
    if run.held:
        held = counted(run.held, "request")
        yield f"{held} waited in this client because of --concurrency, and the latencies include that"
    if uncounted := sum(outcome.counted_tokens is None for outcome in served):
        yield f"{counted(uncounted, 'answer')} had no token counts, so each chunk was counted as one token"
    if short := sum(outcome.output_tokens < outcome.shape.output_tokens for outcome in served if outcome.shape):
        yield f"{counted(short, 'answer')} came out shorter than asked for; the server may not support ignore_eos"
    if lengths := [(o.shape.prompt_tokens, o.prompt_tokens) for o in served if o.shape and o.prompt_tokens]:
        asked, found = np.mean(lengths, axis=0)
        if abs(found / asked - 1) > 0.1:
            yield f"prompts had {found:,.0f} tokens on average, with any chat template, and not {asked:,.0f}"
