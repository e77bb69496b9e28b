"""What `moesaic plan` expects of this machine, beside the standard workload on the config that it writes."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from bench.harness.grpc_load import send
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model

SPEED_WITHIN, MEMORY_WITHIN = 0.25, 0.1


def plan(model: str, workers: int, count: int, *options: str) -> Any:
    command = [sys.executable, "-m", "moesaic.cluster", "plan", model, "--json", f"--concurrency={count}"]
    return json.loads(subprocess.check_output([*command, f"--set=experts.workers={workers}", *options]))


def compare(model: str, workers: int, count: int, repeats: int, prompts: Prompts) -> bool:
    """Plans and runs take turns, since a shared machine drifts. Returns whether they agree."""
    with tempfile.TemporaryDirectory() as folder:
        config = str(Path(folder, "plan.yaml"))
        plans, runs = [plan(model, workers, count, "--output", config)], []
        with Serving("--config", config) as serving:
            address, root = serving.wait_until_ready().address, psutil.Process(serving.process.pid)
            for _ in range(repeats):
                runs.append(send(address, prompts.take(count), OUTPUT_TOKENS))
                if len(runs) == 1:  # before the prefix cache holds several runs
                    memory_bytes = sum(own.memory_full_info().pss for own in (root, *root.children(recursive=True)))
                plans.append(plan(model, workers, count))
    expected = statistics.median(own["tokens_per_s"] for own in plans)
    rate = statistics.median(run.tokens_per_s for run in runs)
    expected_first_s = statistics.median(own["first_token_s"] for own in plans)
    first_s = statistics.median(statistics.fmean(trace.token_times_s[0] for trace in run.traces) for run in runs)
    speed_error, memory_error = expected / rate - 1, plans[0]["host_memory_bytes"] / memory_bytes - 1
    print(
        f"{workers} expert workers, C={count}: {expected:.1f} tokens/s for {rate:.1f} ({speed_error:+.0%});"
        f" first token in {expected_first_s:.2f} s for {first_s:.2f} ({expected_first_s / first_s - 1:+.0%});"
        f" {plans[0]['host_memory_bytes'] >> 20:,} MiB for {memory_bytes >> 20:,} ({memory_error:+.0%})",
        flush=True,
    )
    return bool(abs(speed_error) <= SPEED_WITHIN and abs(memory_error) <= MEMORY_WITHIN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for a dense one, add --expert-workers 0")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--expert-workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    prompts, cases = (
        Prompts(fetch_model(arguments.model).folder),
        itertools.product(arguments.expert_workers, arguments.concurrency),
    )
    agreements = [compare(arguments.model, workers, count, arguments.repeats, prompts) for workers, count in cases]
    sys.exit(not all(agreements))


if __name__ == "__main__":
    main()
