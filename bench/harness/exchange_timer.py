"""Times one layer's exchange, as a recorded decode step makes it, against peers that compute nothing.

It runs as a script in this checkout or in one of release 0.1.0, and so imports Moesaic only once it knows which. For
each line "LINK PEERS ROWS" on its standard input, it prints the median time of a layer in seconds.
"""

import contextlib
import functools
import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

WIDTH, EXPERTS, TOP_K = 1024, 32, 8  # Granite's
MOST_PEERS, MOST_ROWS, LAYERS = 16, 32, 400


def find(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"moesaic.{module}"), attribute)


class Current:
    """How this release serves and makes calls."""

    kernels: Any

    def __init__(self) -> None:
        self.terms = find("workers.exchange.protocol.terms.LinkTerms")("", "bfloat16", 1, EXPERTS, WIDTH, TOP_K)
        self.end = functools.partial(find("workers.exchange.protocol.terms.LinkEnd"), self.terms, timeout_s=60)
        self.place = find("cluster.policies.expert_placement.place_experts")
        self.remote = find("workers.exchange.remote_experts.RemoteExperts")
        self.load_kernels = find("workers.kernel_choice.load_kernels")

    def serve(self) -> Any:
        return find("workers.exchange.idle_peer.start_idle_peer")("127.0.0.1", self.end(("shm", "tcp", "gloo")))

    def record(self, experts: Any, *inputs: torch.Tensor) -> list[Callable[[], object]]:
        """The functions that replay one layer's exchange."""
        self.kernels.begin()
        call = experts.dispatch(0, *inputs)
        replays = []
        if experts.is_recordable:
            call.start()
            call.wait()
        else:
            replays = [self.kernels.end(), call.start, call.wait]
            self.kernels.begin()
        call.combine()
        return [*replays, self.kernels.end()]


class First(Current):
    """The same for release 0.1.0."""

    def __init__(self) -> None:
        self.terms = find("workers.exchange.terms.LinkTerms")("", "bfloat16", 1, WIDTH, TOP_K)
        self.end = functools.partial(find("workers.exchange.terms.LinkEnd"), self.terms, timeout_s=60)
        self.place = find("cluster.placement.place_experts")
        self.remote = find("workers.exchange.remote.RemoteExperts")
        self.load_kernels = find("workers.kernels.select.load_kernels")

    def serve(self) -> Any:
        return find("workers.exchange.callee.LinkServer")("127.0.0.1", self.end(("shm", "gloo")), lambda *call: (0, 0))

    def record(self, experts: Any, *inputs: torch.Tensor) -> list[Callable[[], object]]:
        self.kernels.begin()
        handle = experts.prepare(0, *inputs)
        before = self.kernels.end()
        self.kernels.begin()
        experts.gather(handle)
        return [before, lambda: experts.start(handle), lambda: experts.wait(handle), self.kernels.end()]


def run_peer(release: Current, pipe: Connection) -> None:
    pipe.send(release.serve().address)
    pipe.recv()


def layer_s(release: Current, experts: Any, count: int) -> float:
    rows = torch.zeros(count, WIDTH, dtype=torch.bfloat16)
    all_weights, all_ids = torch.rand(LAYERS, count, EXPERTS).topk(TOP_K)
    inputs = list(zip(all_ids.int(), all_weights, strict=True))
    times_s = []
    for replays in [release.record(experts, rows, *own) for own in inputs]:
        started_s = time.perf_counter()
        for replay in replays:
            replay()
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s)


def main() -> None:
    torch.set_num_threads(1)
    release = First() if find("protos.version.__version__") == "0.1.0" else Current()
    context = multiprocessing.get_context("fork")  # before any thread exists
    addresses = []
    for index in range(MOST_PEERS):
        ours, theirs = context.Pipe()
        context.Process(target=run_peer, args=(release, theirs), daemon=True).start()
        addresses.append((f"expert-{index}", ours.recv()))
    release.kernels = release.load_kernels("auto", torch.bfloat16, 1)
    for link, count, rows in map(str.split, sys.stdin):
        peers = dict(addresses[: int(count)])
        placement = release.place(dict.fromkeys(peers, ""), [[1.0] * EXPERTS])
        with contextlib.closing(
            release.remote(peers, placement, release.end((link,)), release.kernels, MOST_ROWS)
        ) as experts:
            print(layer_s(release, experts, int(rows)), flush=True)


if __name__ == "__main__":
    main()
