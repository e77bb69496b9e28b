"""A context of 4,096 tokens on a real cluster: when it returns after a restart, and when its worker is drained."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from bench.harness.checked_streams import await_settled, await_true, bits
from bench.harness.workload import Prompts
from bench.serving import Serving
from moesaic.router.client import Client

CONTEXT_TOKENS = 4096
LEAST_GAIN = 10
LONGEST_PAUSE_S = 1.0
_USUAL = {"experts.workers": 0, "attention.kv_cache": "1GiB"}


def restart(folder: Path, disk: Path, repeats: int) -> list[str]:
    prompts = Prompts(folder, CONTEXT_TOKENS).take(repeats)
    settings = _USUAL | {"attention.kv_disk": "8GiB", "attention.kv_disk_path": disk}
    runs = []
    for _ in ("computed", "fetched"):
        with Serving(str(folder), settings=settings) as serving, Client(serving.wait_until_ready().address) as client:
            client.generate([1, 2, 3], max_tokens=2)  # warms up
            runs.append([_first_token(client, prompt) for prompt in prompts])
            time.sleep(2)  # the status is about a second old
            await_true(lambda: not client.status().workers[0].kv_tiers["ssd"].queued_blocks)
    if any(first[1] != second[1] for first, second in zip(*runs, strict=True)):
        raise SystemExit("error: a fetched context gave other bits")
    for (computed_s, _), (fetched_s, _) in zip(*runs, strict=True):
        print(f"  first token after {computed_s:.2f} s, and after the restart {fetched_s:.2f} s")
    gain = statistics.median(first[0] / second[0] for first, second in zip(*runs, strict=True))
    print(f"restart: the first token comes {gain:.1f} times sooner", flush=True)
    return [f"a returning context is only {gain:.1f} times sooner"] if gain < LEAST_GAIN else []


def drain(folder: Path, _: Path, repeats: int) -> list[str]:
    """Requests go to idle workers in turn, and the newest worker is the one that a smaller pool loses."""
    settings = _USUAL | {"attention.workers": 2, "attention.threads": 2, "drain_timeout_s": 0.5}
    prompts = Prompts(folder, CONTEXT_TOKENS)
    pauses = []
    with Serving(str(folder), settings=settings) as serving, Client(serving.wait_until_ready().address) as client:
        for _attempt in range(2 * repeats + 1):
            await_settled(client)
            pause_s, was_moved = _drain_under(client, prompts.take(1)[0])
            if was_moved:
                pauses.append(pause_s)
                print(f"  longest pause {pause_s:.2f} s", flush=True)
            if len(pauses) == repeats:
                break
            client.scale(attention=2)
    print(f"drain: the longest pause in {len(pauses)} streams that were moved is {max(pauses):.2f} s", flush=True)
    return [f"a drained stream paused for {max(pauses):.2f} s"] if max(pauses) >= LONGEST_PAUSE_S else []


def _first_token(client: Client, prompt: list[int]) -> tuple[float, object]:
    started_s = time.perf_counter()
    reply = client.generate(prompt, max_tokens=1, temperature=0, logprobs=2)
    return time.perf_counter() - started_s, bits(reply)


def _drain_under(client: Client, prompt: list[int]) -> tuple[float, bool]:
    """The stream's longest pause, and whether it has moved. It has not if it was on the worker that stays."""

    def pulled() -> int:
        return sum(worker.kv_tiers["sibling"].hit_tokens for worker in client.status().workers)

    before = pulled()
    times: list[float] = []
    with ThreadPoolExecutor(1) as other_thread:
        for _ in client.stream(prompt, max_tokens=100, temperature=0, ignore_eos=True):
            if not times:
                other_thread.submit(client.scale, attention=1)
            times.append(time.perf_counter())
    time.sleep(2)  # the status is about a second old
    pause_s = max(later - earlier for earlier, later in pairwise(times))
    return pause_s, pulled() > before or pause_s >= LONGEST_PAUSE_S
