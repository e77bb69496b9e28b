"""What splitting a request and a prefill pool gain and cost."""

import argparse
from pathlib import Path

from bench.harness.misses import exit_if_missed
from bench.long_prompts import memory, prefill_pool, split
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model

PARTS = {
    "tokens": split.by_tokens,
    "heads": split.by_heads,
    "pool": prefill_pool.colocated,
    "pool-experts": prefill_pool.with_shared_experts,
    "memory": memory.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    folder: Path = fetch_model(arguments.model).folder
    exit_if_missed([miss for part in arguments.parts for miss in PARTS[part](folder, arguments.repeats)])


if __name__ == "__main__":
    main()
