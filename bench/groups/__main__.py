"""Throughput from one group to four, a whole group killed, and a SIMULATED cluster of 1,000 GPUs."""

import argparse
import signal
import tempfile
from pathlib import Path

from bench.harness.misses import exit_if_missed


def main() -> None:
    from bench.groups import controller_costs, paced_groups, thousand_gpus  # a router's process must not import torch
    from tests.support.checkpoints import write_granite

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["paced", "simulated"])
    parser.add_argument("--gpus", type=int, default=1000, help="of the simulated cluster")
    arguments = parser.parse_args()
    if arguments.gpus < 2 * thousand_gpus.GROUP_GPUS:
        parser.error(f"--gpus must be at least {2 * thousand_gpus.GROUP_GPUS}, which is two groups")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its processes end with it
    misses = []
    if arguments.only != "simulated":
        with tempfile.TemporaryDirectory() as folder:
            misses += paced_groups.run(write_granite(Path(folder)))
    if arguments.only != "paced":
        with tempfile.TemporaryDirectory() as folder:
            misses += thousand_gpus.run(controller_costs.write_model(Path(folder)), arguments.gpus)
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
