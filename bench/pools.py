"""What separate pools cost: Granite's speed on several layouts, as a share of its colocated speed.

Each layout runs beside a colocated cluster, and the two take turns on the same prompts.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple

from bench.harness.grpc_load import Run
from bench.harness.openai_client import send
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from bench.serving import TOPOLOGIES, Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model

SHORT_PROMPT_TOKENS = 16  # one stream's decode rate leaves the prefill out, so a long one would only take time


class Layout(NamedTuple):
    settings: dict[str, object]
    targets: dict[int, float]  # the least share of the colocated speed, by the number of streams


LAYOUTS = {
    "shm": Layout({}, {1: 0.93, 32: 0.97}),
    "tcp": Layout({"exchange.link": "tcp"}, {1: 0.80}),
    "shm8": Layout({"experts.workers": 8}, {1: 0.75}),
}


def decode_rate(run: Run) -> float:
    times_s = run.traces[0].token_times_s
    return (len(times_s) - 1) / (times_s[-1] - times_s[0])


def take_turns(
    servers: list[Serving], batches: list[list[list[int]]], speed: Callable[[Run], float]
) -> list[list[float]]:
    """Each server's speed on each batch."""
    speeds: dict[Serving, list[float]] = {server: [] for server in servers}
    for turn, batch in enumerate(batches):
        for server in reversed(servers) if turn % 2 else servers:
            run = send(f"{server.http_url}/v1", batch, OUTPUT_TOKENS)
            if run.errors:
                sys.exit(f"error: requests failed: {dict(run.errors)}")
            speeds[server].append(speed(run))
    return list(speeds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--pairs", type=int, default=9, help="of runs with one stream")
    parser.add_argument("--batch-pairs", type=int, default=3, help="of runs of the standard workload at C=32")
    arguments = parser.parse_args()
    folder = fetch_model(DEFAULT_MODEL).folder
    prompts = {1: Prompts(folder, SHORT_PROMPT_TOKENS, seed=0), 32: Prompts(folder, seed=0)}
    misses = []
    with Serving(str(folder), settings=TOPOLOGIES["colocated"]) as colocated:
        for name in arguments.layouts:
            with Serving(str(folder), settings=LAYOUTS[name].settings) as split:
                servers = [colocated.wait_until_ready(), split.wait_until_ready()]
                take_turns(servers, [prompts[1].take(1)], decode_rate)  # warms up
                for streams, target in LAYOUTS[name].targets.items():
                    batches = [
                        prompts[streams].take(streams)
                        for _ in range(arguments.pairs if streams == 1 else arguments.batch_pairs)
                    ]
                    if not batches:
                        continue
                    whole, parted = take_turns(
                        servers, batches, decode_rate if streams == 1 else lambda run: run.tokens_per_s
                    )
                    shares = sorted(own / other for own, other in zip(parted, whole, strict=True))
                    print(
                        f"{name}, C={streams}: {statistics.median(parted):.1f} tokens/s, and colocated"
                        f" {statistics.median(whole):.1f}. Share {statistics.median(shares):.3f}"
                        f" ({shares[0]:.2f} to {shares[-1]:.2f}; target {target})",
                        flush=True,
                    )
                    misses += [f"{name} at C={streams}"] if statistics.median(shares) < target else []
    if misses:
        sys.exit(f"Missed: {', '.join(misses)}.")


if __name__ == "__main__":
    main()
