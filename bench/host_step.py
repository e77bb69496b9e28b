"""The host's work for a decode step with a presence penalty, at a short and at a long context. No model runs."""

import statistics
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from bench.harness.bare_workers import new_job
from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.sampling.cpu import sample_on_host
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.sampling.rules import Query
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence

SEQUENCES, VOCAB_SIZE, STEPS = 256, 151_936, 48
CONTEXTS = (320, 32_000)  # nearly all of it output, which is what the penalty counts
MOST_BATCH_S, MOST_GROWTH = 1e-3, 1.25


class Times(NamedTuple):
    ahead_s: float  # to plan the next step, which a worker does while this one runs
    batch_s: float  # to finish the plan, update the tables and build the arrays
    sampling_s: float  # to count the new tokens, apply the penalties and choose
    commit_s: float


def steps(context: int) -> Iterator[Times]:
    rng = np.random.default_rng(0)
    most_blocks = blocks_for(context + SEQUENCES + STEPS)
    scheduler = Scheduler(CacheManager(SEQUENCES * (most_blocks + 1)), 1 << 30, SEQUENCES, prefix_cache=True)
    for index in range(SEQUENCES):
        job = new_job([index], max_tokens=2 * context, presence_penalty=0.5)
        job.resumption.output.extend(rng.integers(VOCAB_SIZE, size=context + index % 16).tolist())
        scheduler.add(Sequence(job))
    tables = np.zeros((1, SEQUENCES, most_blocks), np.int32)
    penalties = Penalties(SEQUENCES, VOCAB_SIZE, torch.device("cpu"))
    logits = torch.randn(VOCAB_SIZE).expand(SEQUENCES, -1)
    while True:
        started_s = time.perf_counter()
        plan = scheduler.plan()
        *entries, blocks = np.asarray(plan.table_updates).reshape(-1, 4).T
        tables[tuple(entries)] = blocks
        batch = HostBatch.of(plan, tables)
        built_s = time.perf_counter()
        penalties.update(plan)
        queries = [Query(own, scheduler.running[own].prompt, 0, end - 1) for own, _, end, *_ in plan.chunks]
        chosen = sample_on_host(logits[: len(queries)], queries, penalties)
        sampled_s = time.perf_counter()
        scheduler.plan_ahead(plan)
        planned_s = time.perf_counter()
        for chunk, token in zip(plan.chunks, chosen, strict=True):
            assert token
            scheduler.commit(chunk).append(token.token_id)
        if batch.is_decode:  # of all sequences, since any that waited would have been admitted
            yield Times(
                planned_s - sampled_s, built_s - started_s, sampled_s - built_s, time.perf_counter() - planned_s
            )


def main() -> None:
    torch.set_num_threads(1)
    runs = [steps(context) for context in CONTEXTS]
    samples = [[next(run) for run in runs] for _ in range(STEPS)]  # in turns, so that both meet the same noise
    short, long = (Times(*map(statistics.median, zip(*own, strict=True))) for own in zip(*samples, strict=True))
    print(f"{SEQUENCES} sequences and a vocabulary of {VOCAB_SIZE:,}; medians of {STEPS} steps")
    for context, times in zip(CONTEXTS, (short, long), strict=True):
        print(
            f"{context:>6,} tokens: {times.batch_s * 1e3:.2f} ms to build the batch,"
            f" and {times.ahead_s * 1e3:.2f} ms to plan ahead; for each sequence,"
            f" {times.sampling_s / SEQUENCES * 1e3:.3f} ms to sample"
            f" and {times.commit_s / SEQUENCES * 1e3:.3f} to commit"
        )
    if long.batch_s > MOST_BATCH_S or sum(long) > MOST_GROWTH * sum(short):
        sys.exit(
            f"Missed: a batch in {MOST_BATCH_S * 1e3:g} ms, and at most {MOST_GROWTH} times the short context's time"
        )


if __name__ == "__main__":
    main()
