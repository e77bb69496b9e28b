"""Two attention workers of one thread each, with `attention.split` at auto and at 1. The two clusters take turns."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from bench.harness.workload import Prompts
from bench.long_prompts.clusters import PROMPT_TOKENS, check_same, cluster, timed_tokens
from moesaic.router.client import Client

LEAST_GAIN = 1.6
MOST_LOSS = 0.03
CONTEXT_TOKENS = 16_000
_ALONE, _SPLIT = ({"attention.workers": 2, "attention.split": split} for split in (1, "auto"))
_LOAD_CLIENTS, _LOAD_REQUESTS, _LOAD_PROMPT_TOKENS, _LOAD_OUTPUT_TOKENS = 8, 24, 1024, 16
_DECODED_TOKENS = 96


def by_tokens(folder: Path, repeats: int) -> list[str]:
    with cluster(folder, _ALONE) as alone, cluster(folder, _SPLIT) as split:
        gains = []
        for prompt in Prompts(folder, PROMPT_TOKENS).take(repeats):
            ([alone_s], expected), ([split_s], scores) = (timed_tokens(own, prompt, 1) for own in (alone, split))
            check_same(expected, scores)
            gains.append(alone_s / split_s)
            print(f"  first token after {alone_s:.2f} s, and split {split_s:.2f} s", flush=True)
        prompts = Prompts(folder, _LOAD_PROMPT_TOKENS)
        shares = []
        for turn in range(repeats):
            load = prompts.take(_LOAD_REQUESTS)
            seconds = {own: _load_s(own, load) for own in (alone, split)[:: 1 if turn % 2 else -1]}
            shares.append(seconds[alone] / seconds[split])
            print(f"  under full load {seconds[alone]:.1f} s, and split {seconds[split]:.1f} s", flush=True)
    gain, share = statistics.median(gains), statistics.median(shares)
    print(f"tokens: the first token comes {gain:.2f} times sooner; under full load, throughput is {share:.3f} times")
    misses = [f"a split prompt is only {gain:.2f} times sooner"] if gain < LEAST_GAIN else []
    return misses + ([f"splitting loses {1 - share:.1%} under load"] if share < 1 - MOST_LOSS else [])


def by_heads(folder: Path, repeats: int) -> list[str]:
    """The first request fills the prefix cache. Each is timed over its second half, once a helper has caught up."""
    [prompt] = Prompts(folder, CONTEXT_TOKENS).take(1)
    with cluster(folder, _ALONE) as alone, cluster(folder, _SPLIT) as split:
        gains = []
        for _ in range(repeats):
            runs = [timed_tokens(own, prompt, _DECODED_TOKENS) for own in (alone, split)]
            check_same(*(scores for _, scores in runs))
            alone_s, split_s = (_later_gap_s(times) for times, _ in runs)
            gains.append(alone_s / split_s)
            firsts = " and ".join(f"{times[0]:.1f} s" for times, _ in runs)
            print(f"  {alone_s * 1e3:.1f} ms a token, and split {split_s * 1e3:.1f} ms; first tokens after {firsts}")
        time.sleep(2.5)  # the status is that old
        steps = sum(worker.split.shared_steps for worker in split.status().workers)
    print(f"heads: at {CONTEXT_TOKENS:,} tokens, decoding is {statistics.median(gains):.2f} times as fast", end="")
    print(f", with {steps} of {repeats * _DECODED_TOKENS} steps shared", flush=True)
    return []


def _load_s(client: Client, prompts: list[list[int]]) -> float:
    started_s = time.perf_counter()
    with ThreadPoolExecutor(_LOAD_CLIENTS) as threads:
        list(threads.map(lambda prompt: timed_tokens(client, prompt, _LOAD_OUTPUT_TOKENS), prompts))
    return time.perf_counter() - started_s


def _later_gap_s(times: list[float]) -> float:
    return statistics.fmean(later - earlier for earlier, later in pairwise(times[len(times) // 2 :]))
