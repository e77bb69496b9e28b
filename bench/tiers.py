"""One stream on Granite with a part of its experts in memory: bits, peak memory, hit rates and decode speed."""

import argparse
import itertools
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from bench.harness.disk_rate import packed_files, read_bytes_per_s
from bench.harness.misses import exit_if_missed
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.admin_pb2 import TierStatus
from moesaic.router.client import Client
from moesaic.workers.models.model import Model

OVERHEAD_BYTES = 500 << 20
TARGETS_AT_A_QUARTER = {"resident": 0.45, "resident or prefetched": 0.85, "of the disk's limit": 0.7}
_PACKING_S = 600
_REPORT_S = 4.5  # two rounds of the controller's measurements


@dataclass(frozen=True)
class Result:
    scores: list[bytes]
    decode_s: float  # for a token
    peak_bytes: int  # of the largest worker that has experts
    cluster_bytes: int
    decode: dict[str, float]  # the tiers' counts, for a token
    disk_bytes_per_s: float  # the better of just before and just after, since a shared disk's rate drifts

    @classmethod
    def of(cls, model: Model, settings: dict[str, object], prompt: list[int], tokens: int, packed: Path | None) -> Self:
        """With no memory of hot experts. The prompt is sent once beforehand, so that the counts are of decoding.

        If there is a folder for `packed` experts, it waits until they are all there.
        """
        settings = settings | {"experts.disk_cache": packed or "off"}
        with (
            tempfile.TemporaryDirectory() as cache,
            Serving(str(model.folder), settings=settings, env=os.environ | {"XDG_CACHE_HOME": cache}) as serving,
            Client(serving.wait_until_ready().address) as client,
        ):
            if packed:
                _await_packing(model, packed, serving)
            first = client.generate(prompt, max_tokens=1, temperature=0).token_ids
            before, times_s, scores = _tiers(client), [], []
            rate = read_bytes_per_s(model, packed)
            for reply in client.stream(
                [*prompt, *first], max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=5
            ):
                times_s.append(time.perf_counter())
                scores += [entry.SerializeToString() for entry in reply.logprobs]
            rate = max(rate, read_bytes_per_s(model, packed))
            after, root = _tiers(client), psutil.Process(serving.process.pid)
            counts = {
                name: sum(getattr(after[pid], name) - getattr(before[pid], name) for pid in after) / tokens
                for name in ("hits", "misses", "prefetches", "prefetch_hits", "read_bytes", "stall_s")
            }
            cluster_bytes = sum(process.memory_full_info().pss for process in (root, *root.children(recursive=True)))
            decode_s = (times_s[-1] - times_s[0]) / (tokens - 1)
            return cls(scores, decode_s, max(map(_peak, after)), cluster_bytes, counts, rate)


def _await_packing(model: Model, packed: Path, serving: Serving) -> None:
    deadline_s = time.monotonic() + _PACKING_S
    while len(packed_files(packed)) < model.spec.moe_layer_count * model.spec.experts:
        if "packed" in serving.output or time.monotonic() > deadline_s:  # only a warning has that word
            sys.exit(f"The experts were not all packed into {packed}:\n{serving.output}")
        time.sleep(0.5)


def _tiers(client: Client) -> dict[int, TierStatus]:
    """Each worker's counts of its DRAM, with what it has read from its disk and how long it has waited for that."""
    time.sleep(_REPORT_S)
    tiers = {}
    for worker in client.status().workers:
        if worker.tiers:
            tiers[worker.pid] = own = worker.tiers["dram"]
            own.read_bytes = worker.tiers["ssd"].read_bytes
            own.stall_s = worker.tiers["ssd"].stall_s
    return tiers


def _peak(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def _measure(
    model: Model, prompt: list[int], workers: int, percent: int, packed: Path | None
) -> tuple[Result, list[str]]:
    """Prints one run's figures, and returns the targets that it has missed."""
    expert_bytes = sum(extent.nbytes for extent in model.weights.moe_layers[0].experts[0].extents)
    budget = expert_bytes * model.spec.moe_layer_count * model.spec.experts * percent // 100 // max(workers, 1)
    settings: dict[str, object] = {"experts.workers": workers, "experts.dram": budget}
    result = Result.of(model, settings, prompt, OUTPUT_TOKENS, packed if percent < 100 else None)
    print(
        f"{workers} expert workers, {percent}%: {1 / result.decode_s:.2f} tokens/s; a worker's peak is"
        f" its budget + {result.peak_bytes - budget >> 20} MiB; the cluster has {result.cluster_bytes >> 20} MiB",
        flush=True,
    )
    misses = [f"peak memory at {percent}%"] if workers and result.peak_bytes > budget + OVERHEAD_BYTES else []
    if percent >= 100:
        return result, misses
    rate = result.disk_bytes_per_s
    counts = result.decode
    uses = counts["hits"] + counts["misses"]
    figures = {
        "resident": counts["hits"] / uses,
        "resident or prefetched": (counts["hits"] + counts["prefetch_hits"]) / uses,
        "of prefetches used": counts["prefetch_hits"] / counts["prefetches"],
        "of the disk's limit": counts["misses"] * expert_bytes / rate / result.decode_s,
    }
    print(" ", *(f"{value:.0%} {name};" for name, value in figures.items()), f"{rate / 1e9:.2f} GB/s")
    reads = counts["read_bytes"] / expert_bytes
    print(
        f"  a token takes {result.decode_s * 1e3:.0f} ms, has {counts['misses']:.1f} misses"
        f" and makes {reads:.1f} reads, which take the disk {counts['read_bytes'] / rate * 1e3:.0f} ms;"
        f" a worker waits for it for {counts['stall_s'] / max(workers, 1) * 1e3:.0f} ms",
        flush=True,
    )
    if percent == 25:
        misses += [name for name, least in TARGETS_AT_A_QUARTER.items() if figures[name] < least]
    return result, misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--percents", type=int, nargs="+", default=[100, 25, 10], help="of the experts, in memory")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2], help="expert workers, or 0 for colocated")
    parser.add_argument("--seed", type=int, default=0, help="picks the prompt")
    parser.add_argument("--folder", help="where to put the packed experts for the run; it must be on a disk")
    parser.add_argument("--unpacked", action="store_true", help="read the checkpoint, with experts.disk_cache=off")
    arguments = parser.parse_args()
    model = fetch_model(DEFAULT_MODEL)
    [prompt] = Prompts(model.folder, seed=arguments.seed).take(1)
    runs = list(itertools.product(arguments.workers, arguments.percents))
    if 100 not in arguments.percents:  # for the bits that the others must give
        runs.insert(0, (0, 100))
    answers = set()
    misses = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for workers, percent in runs:
            result, missed = _measure(model, prompt, workers, percent, None if arguments.unpacked else Path(folder))
            answers.add(tuple(result.scores))
            misses += [f"{name} with {workers} expert workers" for name in missed]
    print("All gave the same bits." if len(answers) == 1 else "The bits differ.")
    exit_if_missed(misses if len(answers) == 1 else [*misses, "exactness"])


if __name__ == "__main__":
    main()
