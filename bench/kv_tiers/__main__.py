"""What the KV tiers gain and cost."""

import argparse
import tempfile
from pathlib import Path

from bench.harness.misses import exit_if_missed
from bench.kv_tiers import long_context, trace, writing
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model

PARTS = {"restart": long_context.restart, "drain": long_context.drain, "writing": writing.measure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trace", type=Path, help="a Mooncake trace, to be replayed on a tiny model")
    parser.add_argument("--folder", type=Path, help="on the disk to be measured; by default the temporary folder")
    arguments = parser.parse_args()
    misses = []
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as disk:
            misses += PARTS[part](fetch_model(arguments.model).folder, Path(disk), arguments.repeats)
    if arguments.trace:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as disk:
            misses += trace.replay(arguments.trace, Path(disk))
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
