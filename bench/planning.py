"""What `moesaic plan` expects of this machine, beside the standard workload on the config that it writes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from bench.load import send
from bench.serving import Serving
from bench.workload import OUTPUT_TOKENS, Prompts
from moesaic.cluster.config import DEFAULT_MODEL
from moesaic.cluster.hub import fetch_model

SPEED_WITHIN, MEMORY_WITHIN = 0.25, 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--expert-workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    prompts, has_missed = Prompts(fetch_model(DEFAULT_MODEL).folder), False
    for workers in arguments.expert_workers:
        for count in arguments.concurrency:
            with tempfile.TemporaryDirectory() as folder:
                config = str(Path(folder, "plan.yaml"))
                options = [f"--concurrency={count}", f"--set=experts.workers={workers}", "--json", "--output", config]
                plan = json.loads(
                    subprocess.check_output([sys.executable, "-m", "moesaic.cluster", "plan", DEFAULT_MODEL, *options])
                )
                with Serving("--config", config) as serving:
                    address, root = serving.wait_until_ready().address, psutil.Process(serving.process.pid)
                    runs = [send(address, prompts.take(count), OUTPUT_TOKENS)]
                    memory_bytes = sum(own.memory_full_info().pss for own in (root, *root.children(recursive=True)))
                    runs += [send(address, prompts.take(count), OUTPUT_TOKENS) for _ in range(arguments.repeats - 1)]
            rate = statistics.median(run.tokens_per_s for run in runs)
            speed_error, memory_error = plan["tokens_per_s"] / rate - 1, plan["host_memory_bytes"] / memory_bytes - 1
            print(
                f"{workers} expert workers, C={count}: {plan['tokens_per_s']:.1f} tokens/s for {rate:.1f}"
                f" ({speed_error:+.0%}); {plan['host_memory_bytes'] >> 20:,} MiB for {memory_bytes >> 20:,}"
                f" ({memory_error:+.0%})",
                flush=True,
            )
            has_missed |= abs(speed_error) > SPEED_WITHIN or abs(memory_error) > MEMORY_WITHIN
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
