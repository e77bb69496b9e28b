"""What writing every block to disk costs the standard workload."""

import contextlib
import statistics
from pathlib import Path

from bench.harness.bare_workers import attention_settings, new_job, sole_holder, worker_settings
from bench.harness.taking_turns import Gated, take_turns
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from moesaic.workers.attention.worker import AttentionWorker

MOST_COST = 0.03
TURN_S = 1.5
_PROMPTS_PER_REPEAT = {1: 4, 32: 32}  # by concurrency


def measure(folder: Path, disk: Path, repeats: int) -> list[str]:
    misses = []
    prompts = Prompts(folder)
    with contextlib.ExitStack() as stack:
        workers = []
        for budget_bytes in (0, 8 << 30):
            own = attention_settings(kv_cache_bytes=512 << 20, kv_disk_bytes=budget_bytes, kv_disk_path=disk)
            worker = AttentionWorker(worker_settings(folder, "cpu"), own, {}, sole_holder(folder))
            workers.append(Gated(stack.enter_context(contextlib.closing(worker))))
        take_turns(workers, [new_job(prompt, max_tokens=2) for prompt in prompts.take(4)], TURN_S)  # warms up
        for count, per_repeat in _PROMPTS_PER_REPEAT.items():
            costs = []
            for _ in range(repeats * per_repeat // count):
                jobs = [new_job(prompt, max_tokens=OUTPUT_TOKENS) for prompt in prompts.take(count)]
                without, writing = take_turns(workers, jobs, TURN_S)
                costs.append(1 - without.seconds / writing.seconds)
            cost = statistics.median(costs)
            print(f"writing at C={count} costs {cost:.1%} ({min(costs):.1%} to {max(costs):.1%})", flush=True)
            if cost >= MOST_COST:
                misses.append(f"writing costs {cost:.1%} at C={count}")
        print(f"  {workers[1].worker.measure().kv_tiers['ssd'].written_bytes / 1e6:,.0f} MB were written")
    return misses
