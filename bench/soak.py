"""Injects 10,000 faults under checked streams, on a tiny model.

Routers and workers are real, with real sockets, but share this process so that a fault takes milliseconds. A lost
worker is closed in the middle of its work, and this script replaces it as the controller would. A lost router is a
relay in front of one that cuts a stream. `bench.chaos` kills real processes under the real controller.
"""

import argparse
import itertools
import logging
import math
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.harness.checked_streams import Request, Streams, varied_requests
from bench.harness.misses import exit_if_missed
from moesaic.router.client import Client
from moesaic.workers.attention.worker import AttentionWorker
from moesaic.workers.experts.worker import ExpertWorker
from tests.router.resuming.relay import Relay, second_router
from tests.support.checkpoints import write_granite
from tests.support.clusters import start_cluster, wait_for

SETTINGS = {"attention.workers": 2, "experts.workers": 2, "experts.copies": 2, "attention.kv_cache": "2MiB"}
SETTINGS |= {"attention.threads": 1, "experts.threads": 1, "attention.max_batch_tokens": 16}
TOKENS = 40
_POLL_S = 0.002


def _requests() -> list[Request]:
    numbers = {"type": "array", "items": {"type": "integer"}, "minItems": TOKENS}
    constrained: Request = "Primes:", {"json_schema": numbers, "max_tokens": TOKENS, "seed": 3, "logprobs": 2}
    return [*varied_requests([[5, 6, 7], list(range(40)), list(range(9, 30))], TOKENS), constrained]


class Soak:
    """A cluster with two of everything, and the faults that it can suffer."""

    def __init__(self, cluster: Any, seed: int) -> None:
        self.faults = Counter[str]()
        self._cluster = cluster
        self._rng = random.Random(seed)
        self._routers = [cluster, second_router(cluster, cluster.layout.router)]
        self._numbers = itertools.count(2)
        self._placement = cluster.layout.placement
        self._cuts_due = 0
        relays = [cluster.enter_context(Relay(own.address, self._cuts())) for own in self._routers]
        self._relays = relays
        self.streams = Streams(cluster.enter_context(Client([own.address for own in relays])), _requests())

    def inject(self) -> None:
        """One fault. It returns once the cluster has two of everything again, and every stream has gone on."""
        kinds: list[Callable[[], None]] = [self._lose_attention_worker, self._lose_expert_worker, self._lose_router]
        self._rng.choice(kinds)()
        before = list(self.streams.tokens)
        for index, tokens in enumerate(before):
            wait_for(lambda i=index, t=tokens: self.streams.tokens[i] not in (0, t), interval_s=_POLL_S)
        for relay in self._relays:
            relay.requests.clear()
            relay.request_ids.clear()

    def _lose_attention_worker(self) -> None:
        cluster = self._cluster
        jobs = sum((Counter(own.router.poll().open_jobs) for own in self._routers), Counter[str]())
        lost = self._rng.choice(list(jobs or cluster.addresses))
        cluster.workers.pop(lost).close()
        name = f"attention-{next(self._numbers)}"
        layout = cluster.layout
        settings = replace(layout.first("attention").settings, id=name, number=self._rng.randrange(2))
        worker = AttentionWorker(settings, layout.attention, dict(cluster.expert_addresses), self._placement)
        cluster.workers[name] = worker
        for own in self._routers:
            del own.addresses[lost]
            own.serve_from(name, worker.info.address)
        self.faults["attention workers"] += 1

    def _lose_expert_worker(self) -> None:
        cluster = self._cluster
        lost = self._rng.choice(list(cluster.expert_addresses))
        cluster.workers.pop(lost).close()
        del cluster.expert_addresses[lost]
        name = f"expert-{next(self._numbers)}"
        renamed = self._placement.renamed({own: own for own in cluster.expert_addresses} | {lost: name})
        self._placement = replace(renamed, version=renamed.version + 1)
        settings = replace(cluster.layout.first("expert").settings, id=name)
        cluster.workers[name] = ExpertWorker(settings, self._placement.held_by(name))
        cluster.expert_addresses[name] = cluster.workers[name].info.address
        callers = [cluster.workers[own] for own in cluster.addresses]
        for worker in callers:
            worker.place(dict(cluster.expert_addresses), self._placement)
        wait_for(lambda: all(name in own.measure().links for own in callers), interval_s=_POLL_S)
        self.faults["expert workers"] += 1

    def _lose_router(self) -> None:
        self._cuts_due += 1

    def _cuts(self) -> Iterator[float]:
        def cut() -> float:
            if self._cuts_due <= 0:
                return math.inf
            self._cuts_due -= 1
            self.faults["streams' routers"] += 1
            return self._rng.randrange(TOKENS)

        return iter(cut, None)


def run_round(seed: int, faults: int) -> tuple[Counter[str], int, list[str]]:
    """Return the faults by kind, the number of whole streams, and what went wrong."""
    logging.disable()
    with tempfile.TemporaryDirectory() as folder, start_cluster(write_granite(Path(folder)), SETTINGS) as cluster:
        soak = Soak(cluster, seed)
        with soak.streams as streams:
            while soak.faults.total() < faults and not streams.faults:
                soak.inject()
        for worker in cluster.workers.values():
            worker.close()
    return soak.faults, streams.whole, streams.faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--faults", type=int, default=1000, help="in each round")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ |= {"GRPC_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    started_s = time.monotonic()
    faults, whole, misses = Counter[str](), 0, []
    seeds = range(arguments.seed, arguments.seed + arguments.rounds)
    # Each round has a new process, since workers are made to end with theirs, and leave memory behind if only closed.
    with ProcessPoolExecutor(max_tasks_per_child=1) as processes:
        for own_faults, own_whole, own_misses in processes.map(partial(run_round, faults=arguments.faults), seeds):
            faults += own_faults
            whole += own_whole
            misses += own_misses
            elapsed_s = time.monotonic() - started_s
            print(
                f"{faults.total():,} faults in {elapsed_s:.0f} s: {whole:,} streams whole, {len(misses)} failed",
                flush=True,
            )
    print("Lost:", ", ".join(f"{count:,} {kind}" for kind, count in sorted(faults.items())))
    exit_if_missed(misses[:5])


if __name__ == "__main__":
    main()
