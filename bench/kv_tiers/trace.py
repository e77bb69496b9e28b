"""The hit rate on a Mooncake trace, with each of its blocks of 512 tokens scaled down to one of the cache's."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.chaos.tiny import write_tiny_granite
from bench.serving import Serving
from moesaic.cluster.load.traces import read_trace
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.router.client import Client
from moesaic.workers.footprint import sequence_kv_bytes
from moesaic.workers.models.model import describe_model

CACHED_SHARE = 0.01
LEAST_OF_UNLIMITED = 0.9
WORKERS = 2
CONCURRENCY = 4
_SCALE = 32
_VOCABULARY = 40_000


def replay(path: Path, disk: Path) -> list[str]:
    """Requests keep their order but not their times, and a few are open at once."""
    shapes = read_trace(path, None)[1]
    requests = [
        ([token for name, _ in shape.shared for token in _tokens_of(name)] + [0], -(-shape.output_tokens // _SCALE))
        for shape in shapes
    ]
    folder = write_tiny_granite(disk / "model")
    seen: set[str] = set()
    repeated = 0
    for shape in shapes:
        repeated += sum(name in seen for name, _ in shape.shared)
        seen.update(name for name, _ in shape.shared)
    prompt_tokens = sum(len(prompt) for prompt, _ in requests)
    unlimited = repeated * BLOCK_TOKENS / prompt_tokens
    blocks = int(CACHED_SHARE * len(seen) / WORKERS)
    print(f"trace: {len(requests):,} requests with {len(seen):,} blocks. A cache without limit hits {unlimited:.1%}.")
    settings = {"experts.workers": 0, "attention.workers": WORKERS, "dtype": "bfloat16", "log.level": "warning"}
    settings["attention.kv_cache"] = sequence_kv_bytes(describe_model(folder), "bfloat16", blocks * BLOCK_TOKENS)
    rate = 0.0
    for name, tiers in (
        ("alone", {}),
        ("with the disk", {"attention.kv_disk": "8GiB", "attention.kv_disk_path": disk}),
    ):
        with Serving(str(folder), settings=settings | tiers) as serving:
            rate = _cached_tokens(serving.wait_until_ready().address, requests) / prompt_tokens
        print(f"  {WORKERS} caches of {blocks} blocks, {name}: {rate:.1%}", flush=True)
    return [f"the hit rate is {rate:.1%}"] if rate < LEAST_OF_UNLIMITED * unlimited else []


def _tokens_of(block: str) -> list[int]:
    return random.Random(block).choices(range(_VOCABULARY), k=BLOCK_TOKENS)


def _cached_tokens(address: str, requests: list[tuple[list[int], int]]) -> int:
    with Client(address) as client, ThreadPoolExecutor(CONCURRENCY) as threads:

        def send(request: tuple[list[int], int]) -> int:
            return client.generate(
                request[0], max_tokens=request[1], temperature=0, ignore_eos=True
            ).usage.cached_tokens

        return sum(threads.map(send, requests))
