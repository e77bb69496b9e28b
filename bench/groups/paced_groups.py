"""Real groups of paced workers: throughput from one group to four, and a whole group killed under open streams."""

import os
import signal
import statistics
from pathlib import Path

from bench.harness import grpc_load
from bench.harness.checked_streams import Streams, await_settled, await_true, varied_requests
from bench.paced import BATCH, STEP_S, paced_serving
from moesaic.router.client import Client

GROUPS = (1, 2, 3, 4)
LEAST_SHARE = 0.9  # of linear
_TOKENS = 48
_REPEATS = 3
_SETTINGS = {"experts.workers": 2, "experts.threads": 1, "attention.kv_cache": "64MiB"}


def run(folder: Path) -> list[str]:
    """Print the results, and return the targets that were missed."""
    with paced_serving(str(folder), _SETTINGS) as serving, Client(serving.wait_until_ready().address) as client:
        print(f"Each group has 1 attention worker, paced at {BATCH / STEP_S:g} tokens/s, and 2 expert workers.")
        return _measure_throughput(client, serving.address) + _kill_a_group(client)


def _measure_throughput(client: Client, address: str) -> list[str]:
    misses = []
    rates = []
    for groups in GROUPS:
        client.scale(groups=groups)
        await_settled(client)
        prompts = [[5, 6, 7, 8 + index] for index in range(groups * BATCH)]
        runs = [grpc_load.send(address, prompts, _TOKENS) for _ in range(_REPEATS)]
        rates.append(statistics.median(run.tokens_per_s for run in runs))
        share = rates[-1] / (groups * rates[0])
        print(f"{groups} groups: {rates[-1]:,.0f} tokens/s, {share:.1%} of linear", flush=True)
        if share < LEAST_SHARE or any(run.errors for run in runs):
            misses.append(f"{groups} groups are too slow, or had errors")
    await_true(lambda: all(own.expert_rows for own in client.status().workers if own.role == "expert"), 10)
    return misses


def _kill_a_group(client: Client) -> list[str]:
    prompts = [[5 + index] * 20 for index in range(3 * len(GROUPS))]
    with Streams(client, varied_requests(prompts, max_tokens=20)) as streams:
        await_true(lambda: min(streams.tokens) >= 4)
        pids = [worker.pid for worker in client.status().workers if worker.group == 0]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        streams.await_turn()
        pause_s = streams.longest_pause_s
        for pid in pids:
            await_settled(client, without=pid)
        streams.await_turn()
    print(
        f"A whole group was killed under {len(prompts)} open streams, and replaced. The longest pause was"
        f" {pause_s:.2f} s. {streams.whole} streams ended whole, and {len(streams.faults)} failed or changed."
    )
    return streams.faults
