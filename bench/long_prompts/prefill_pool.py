"""The gaps between other streams' tokens while long prompts arrive one after the other, with and without a pool."""

import contextlib
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness.workload import Prompts
from bench.long_prompts.clusters import PROMPT_TOKENS, check_same, cluster, timed_tokens
from moesaic.router.client import Client

MOST_SHARE = 1 / 3
STREAMS = 4
_WITHOUT = {"attention.workers": 2}
_WITH = {"attention.workers": 1, "prefill.workers": 1}


class _Run(NamedTuple):
    gaps_s: list[float]
    first_token_s: float  # of the long prompts
    scores: list[list[bytes]]


def colocated(folder: Path, repeats: int) -> list[str]:
    """Two workers of one thread each: both for everything, or one for each pool."""
    share = _compare("pool", folder, repeats, {})
    return [f"the p99 gap is {share:.2f} of that without a pool"] if share > MOST_SHARE else []


def with_shared_experts(folder: Path, repeats: int) -> list[str]:
    """The same, with one expert worker of one thread that both call. It needs three cores to be fair."""
    _compare("pool-experts", folder, repeats, {"experts.workers": 1, "experts.threads": 1})
    return []


def _compare(name: str, folder: Path, repeats: int, settings: Mapping[str, object]) -> float:
    long_prompts, short_prompts = Prompts(folder, PROMPT_TOKENS).take(repeats), Prompts(folder).take(STREAMS)
    runs = []
    for title, own in (("without a pool", _WITHOUT), ("with it", _WITH)):
        with cluster(folder, own | dict(settings)) as client:
            runs.append(run := _run(client, long_prompts, short_prompts))
        median, p99, longest = np.percentile(run.gaps_s, [50, 99, 100]) * 1e3
        print(
            f"  {title}: {len(run.gaps_s)} gaps, median {median:.0f} ms, p99 {p99:.0f} ms, longest {longest:.0f} ms;"
            f" a long prompt takes {run.first_token_s:.1f} s",
            flush=True,
        )
    check_same(*(run.scores for run in runs))
    share = float(np.percentile(runs[1].gaps_s, 99) / np.percentile(runs[0].gaps_s, 99))
    print(f"{name}: the p99 gap is {share:.3f} of that without a pool", flush=True)
    return share


def _run(client: Client, long_prompts: list[list[int]], short_prompts: list[list[int]]) -> _Run:
    is_over = threading.Event()
    have_begun = threading.Barrier(len(short_prompts) + 1)

    def stream(prompt: list[int]) -> list[float]:
        times: list[float] = []
        with contextlib.closing(client.stream(prompt, max_tokens=2000, temperature=0, ignore_eos=True)) as replies:
            for _ in replies:
                if not times:
                    have_begun.wait()
                times.append(time.perf_counter())
                if is_over.is_set():
                    break
        return [later - earlier for earlier, later in pairwise(times)]

    with ThreadPoolExecutor(len(short_prompts)) as threads:
        streams = threads.map(stream, short_prompts)
        have_begun.wait()
        try:
            answers = [timed_tokens(client, prompt, 1) for prompt in long_prompts]
        finally:
            is_over.set()
        gaps_s = [gap for own in streams for gap in own]
    return _Run(gaps_s, float(np.median([times[0] for times, _ in answers])), [scores for _, scores in answers])
