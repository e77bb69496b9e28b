"""A discrete-event simulation of one attention worker: the real scheduler, on a clock that each step moves on."""

import math
import statistics
from collections import deque

from moesaic.cluster.planning.estimates.queueing import Latency
from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import TO_CHOOSE
from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheSpec


def simulate(worker, arrivals_s):
    """The latency of requests that arrive at these times."""
    blocks = (worker.max_running + 1) * blocks_for(worker.prompt_tokens + worker.output_tokens)
    cache = CacheManager(blocks, CacheLayout((CacheSpec(),)))
    scheduler = Scheduler(cache, worker.batch_tokens, worker.max_running, prefix_cache=False)
    job = Job(prompt=[1] * worker.prompt_tokens, sampling=Sampling(max_tokens=worker.output_tokens, ignore_eos=True))
    coming = deque(arrivals_s)
    last_event_s = {}  # of each open request
    first_tokens_s, between_tokens_s = [], []
    now_s = 0
    while coming or last_event_s:
        if not last_event_s:
            now_s = max(now_s, coming[0])
        while coming and coming[0] <= now_s:
            sequence = Sequence(job, coming[0])
            last_event_s[sequence] = coming.popleft()
            scheduler.add(sequence)
        plan = scheduler.plan()
        decoding = sum(chunk.start >= worker.prompt_tokens for chunk in plan.chunks)
        now_s += worker.step_s(len(plan.token_ids) - decoding, decoding)
        for chunk in plan.chunks:
            sequence = scheduler.commit(chunk)
            if chunk.next_token == TO_CHOOSE:
                (between_tokens_s if sequence.output else first_tokens_s).append(now_s - last_event_s[sequence])
                last_event_s[sequence] = now_s
                sequence.append(1)
            if sequence.finish_reason:
                scheduler.remove(sequence)
                del last_event_s[sequence]
    p95_s = sorted(first_tokens_s)[math.ceil(0.95 * len(first_tokens_s)) - 1]
    return Latency(statistics.fmean(first_tokens_s), p95_s, statistics.fmean(between_tokens_s))
