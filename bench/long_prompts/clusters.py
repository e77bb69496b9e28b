"""The clusters that are compared, and the times of a stream's tokens."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from bench.serving import Serving
from moesaic.router.client import Client

PROMPT_TOKENS = 4096
_USUAL = {"experts.workers": 0, "attention.threads": 1, "prefill.threads": 1, "attention.kv_cache": "1GiB"}


@contextlib.contextmanager
def cluster(folder: Path, settings: Mapping[str, object]) -> Iterator[Client]:
    """Each worker has one thread, and has run once."""
    with (
        Serving(str(folder), settings=_USUAL | dict(settings)) as serving,
        Client(serving.wait_until_ready().address) as client,
    ):
        for first in range(2):
            client.generate(list(range(first, first + 600)), max_tokens=2)
        yield client


def timed_tokens(client: Client, prompt: list[int], count: int) -> tuple[list[float], list[bytes]]:
    """When each token came, from the request's start, and its bits."""
    started_s = time.perf_counter()
    times, scores = [], []
    for reply in client.stream(prompt, max_tokens=count, temperature=0, ignore_eos=True, logprobs=2, timeout_s=3600):
        times.append(time.perf_counter() - started_s)
        scores += [entry.SerializeToString() for entry in reply.logprobs]
    return times, scores


def check_same(first: object, second: object) -> None:
    if first != second:
        raise SystemExit("error: the two clusters gave other bits")
