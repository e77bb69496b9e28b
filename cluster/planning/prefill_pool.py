"""Whether some of a plan's attention workers should be prefill workers, and how many."""

import contextlib
import math
from dataclasses import replace
from typing import NamedTuple

from moesaic.cluster.config.schema import Config
from moesaic.cluster.layout.long_prompts import least_pooled_tokens
from moesaic.cluster.layout.pool_sizes import with_sizes
from moesaic.cluster.planning.estimates.memory import plan_memory
from moesaic.cluster.planning.estimates.speed import SpeedEstimator
from moesaic.cluster.planning.goals import Plan
from moesaic.protos.errors import ConfigError
from moesaic.workers.footprint import sequence_kv_bytes

_TAIL_TOKENS = 16  # of a prompt, which its attention worker still computes
_LEAST_GAIN = 2  # in the longest gap
_LEAST_THROUGHPUT = 0.8


class PrefillAdvice(NamedTuple):
    """The best split of one group's attention workers, by the names that `moesaic plan --json` prints."""

    workers: int  # that only compute prompts; 0 if there can be no such pool
    attention_workers: int  # that are left
    longest_gap_s: float  # between two tokens of a stream, without the pool
    longest_gap_with_pool_s: float
    throughput_share: float  # of the plan's, which a fixed split can only lower
    drawback: str  # why it is not worth having; empty if it is


def as_one_pool(config: Config) -> Config:
    """The config for a search, in which any prefill workers count among the attention workers."""
    workers = config.attention.workers
    return with_sizes(
        config, workers if workers == "auto" else workers + config.prefill.workers, config.experts.workers, 0
    )


def advise(plan: Plan, given_workers: int = 0) -> PrefillAdvice:
    """With `given_workers`, it rates that size. Raises `ConfigError` if those leave no attention worker."""
    scenario = plan.scenario
    total = scenario.attention.workers
    if given_workers >= total:
        raise ConfigError(
            f"prefill.workers is {given_workers}, but the plan has only {total} workers with the dense weights in a"
            " group: set attention.workers too"
        )
    worker = SpeedEstimator.of(scenario, plan.memory).worker()
    _, prompt, output = scenario.workload
    sequences = scenario.sequences
    gap_s = worker.step_s(min(prompt, max(worker.batch_tokens - sequences, 1)), sequences)
    prefill_s = worker.prefill_s(prompt, 0)

    def rated(workers: int) -> PrefillAdvice:
        decoding = sequences * total / (total - workers)
        request_s = prefill_s + (output - 1) * worker.step_s(0, sequences) / sequences
        decode_s = max(output - 1, 1) * worker.step_s(0, decoding) / decoding
        share = min(workers / prefill_s, (total - workers) / decode_s) * request_s / total
        with_pool_s = worker.step_s(min(_TAIL_TOKENS, prompt), decoding)
        return PrefillAdvice(workers, total - workers, gap_s, with_pool_s, min(share, 1), "")

    if total == 1:
        lone = PrefillAdvice(0, 1, gap_s, worker.step_s(min(_TAIL_TOKENS, prompt), sequences), 1, "")
        needs_worker = f"it would cut the longest gap {gap_s / lone.longest_gap_with_pool_s:.0f} times, but needs a"
        return lone._replace(drawback=_drawback(plan, lone, prefill_s) or f"{needs_worker} second attention worker")
    sizes = [given_workers] if given_workers else range(1, total)
    best = max(map(rated, sizes), key=lambda own: own.throughput_share)
    return best._replace(drawback=_drawback(plan, best, prefill_s))


def _drawback(plan: Plan, advice: PrefillAdvice, prefill_s: float) -> str:
    scenario = plan.scenario
    _, prompt, output = scenario.workload
    config = scenario.config
    kv_bytes = sequence_kv_bytes(scenario.sizes.spec, scenario.sizes.weights.dtype, prompt)
    if not config.attention.prefix_cache:
        return "it needs attention.prefix_cache"
    if prompt < (least_tokens := least_pooled_tokens(config, scenario.batch_tokens)):
        return f"prompts of fewer than {least_tokens:,} tokens would skip it"
    if output == 1:
        return "answers of one token have no gap to shorten"
    if advice.longest_gap_s < _LEAST_GAIN * advice.longest_gap_with_pool_s:
        return "a step with a prompt takes less than twice as long as one without"
    if kv_bytes / scenario.hardware.constants["pull_rate"] > prefill_s:
        return "pulling a prompt's KV cache would take longer than computing it"
    if advice.throughput_share < _LEAST_THROUGHPUT:
        return f"this split would lose {1 - advice.throughput_share:.0%} of the throughput"
    concurrency = math.ceil(scenario.running * scenario.attention.workers / advice.attention_workers)
    with contextlib.suppress(ConfigError):
        plan_memory(replace(scenario, workload=scenario.workload._replace(concurrency=concurrency)))
        return ""
    return "the remaining attention workers' KV caches would not hold all sequences"
