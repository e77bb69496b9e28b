"""One stream on Granite with a part of its experts in memory: bits, peak memory, hit rates and decode speed."""

import argparse
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.harness.disk_rate import read_bytes_per_s
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.admin_pb2 import TierStatus
from moesaic.router.client import Client

OVERHEAD_BYTES = 500 << 20
TARGETS_AT_A_QUARTER = {"resident": 0.45, "resident or prefetched": 0.85, "of the disk's limit": 0.7}
_REPORT_S = 4.5  # two rounds of the controller's measurements


@dataclass(frozen=True)
class Result:
    scores: list[bytes]
    decode_s: float  # for a token
    peak_bytes: int  # of the largest worker that has experts
    cluster_bytes: int
    decode: dict[str, float]  # the first tier's counts, for a token

    @classmethod
    def of(cls, model: str, settings: dict[str, object], prompt: list[int], tokens: int) -> "Result":
        """With no memory of hot experts. The prompt is sent once beforehand, so that the counts are of decoding."""
        with (
            tempfile.TemporaryDirectory() as cache,
            Serving(model, settings=settings, env=os.environ | {"XDG_CACHE_HOME": cache}) as serving,
            Client(serving.wait_until_ready().address) as client,
        ):
            first = client.generate(prompt, max_tokens=1, temperature=0).token_ids
            before, times_s, scores = _first_tiers(client), [], []
            for reply in client.stream(
                [*prompt, *first], max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=5
            ):
                times_s.append(time.perf_counter())
                scores += [entry.SerializeToString() for entry in reply.logprobs]
            after, root = _first_tiers(client), psutil.Process(serving.process.pid)
            counts = {
                name: sum(getattr(after[pid], name) - getattr(before[pid], name) for pid in after) / tokens
                for name in ("hits", "misses", "prefetches", "prefetch_hits")
            }
            cluster_bytes = sum(process.memory_full_info().pss for process in (root, *root.children(recursive=True)))
            return cls(scores, (times_s[-1] - times_s[0]) / (tokens - 1), max(map(_peak, after)), cluster_bytes, counts)


def _first_tiers(client: Client) -> dict[int, TierStatus]:
    time.sleep(_REPORT_S)
    return {worker.pid: worker.tiers["dram"] for worker in client.status().workers if worker.tiers}


def _peak(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--percents", type=int, nargs="+", default=[100, 25, 10])
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--seed", type=int, default=0, help="picks the prompt")
    arguments = parser.parse_args()
    model, misses = fetch_model(DEFAULT_MODEL), []
    extents, [prompt] = (
        model.weights.moe_layers[0].experts[0].extents,
        Prompts(model.folder, seed=arguments.seed).take(1),
    )
    expert_bytes, answers = sum(extent.nbytes for extent in extents), set()
    for workers in arguments.workers:
        for percent in arguments.percents:
            budget = expert_bytes * model.spec.moe_layer_count * model.spec.experts * percent // 100 // max(workers, 1)
            settings: dict[str, object] = {"experts.workers": workers, "experts.dram": budget}
            result = Result.of(str(model.folder), settings, prompt, OUTPUT_TOKENS)
            answers.add(tuple(result.scores))
            print(
                f"{workers} expert workers, {percent}%: {1 / result.decode_s:.2f} tokens/s; a worker's peak is"
                f" its budget + {result.peak_bytes - budget >> 20} MiB;"
                f" the cluster has {result.cluster_bytes >> 20} MiB"
            )
            if workers and result.peak_bytes > budget + OVERHEAD_BYTES:
                misses.append(f"peak memory at {percent}%")
            if percent == 100:
                continue
            rate, counts = read_bytes_per_s(model), result.decode
            uses = counts["hits"] + counts["misses"]
            figures = {
                "resident": counts["hits"] / uses,
                "resident or prefetched": (counts["hits"] + counts["prefetch_hits"]) / uses,
                "of prefetches used": counts["prefetch_hits"] / counts["prefetches"],
                "of the disk's limit": counts["misses"] * expert_bytes / rate / result.decode_s,
            }
            print(
                " ", *(f"{value:.0%} {name};" for name, value in figures.items()), f"{rate / 1e9:.2f} GB/s", flush=True
            )
            if percent == 25:
                misses += [name for name, least in TARGETS_AT_A_QUARTER.items() if figures[name] < least]
    print("All gave the same bits." if len(answers) == 1 else "The bits differ.")
    if misses or len(answers) > 1:
        sys.exit(f"Missed: {'; '.join(misses) or 'exactness'}.")


if __name__ == "__main__":
    main()
