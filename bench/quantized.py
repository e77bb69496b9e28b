"""The standard workload, colocated, on a model in bfloat16, on its quantized copies and on a peer. They take turns."""

import argparse
import contextlib
import statistics
from pathlib import Path

from bench.harness.machine_limits import Limits
from bench.harness.misses import exit_if_missed
from bench.harness.openai_client import send
from bench.harness.workload import OUTPUT_TOKENS, PROMPT_TOKENS, Prompts
from bench.serving import TOPOLOGIES, Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model

# The least ratio of two speeds, by concurrency.
TARGETS = {
    ("bfloat16", "limit"): {1: 0.7, 8: 0.7, 32: 0.7},
    ("bfloat16", "that turn's limit"): {},
    ("int8", "bfloat16"): {32: 1.35},
    ("int4", "bfloat16"): {32: 1.35},
    ("int4", "peer"): {1: 1.6, 8: 2.0, 32: 2.2},
}


def tokens_per_s(name: str, url: str, batch: list[list[int]]) -> float:
    run = send(url, batch, OUTPUT_TOKENS)
    if run.errors:
        raise SystemExit(f"error: requests to {name} failed: {dict(run.errors)}")
    return run.tokens_per_s


def report(count: int, rates: dict[str, list[float]]) -> list[str]:
    """Print the median speeds, and the median of each turn's ratios. Return the misses."""
    print(f"C={count}, tokens/s:", ", ".join(f"{name} {statistics.median(own):.1f}" for name, own in rates.items()))
    misses = []
    for (name, other), targets in TARGETS.items():
        if name in rates and other in rates:
            ratios = [own / others for own, others in zip(rates[name], rates[other], strict=True)]
            ratio = statistics.median(ratios)
            print(f"  {name} / {other}: {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)
            if ratio < targets.get(count, 0):
                misses.append(f"{name} / {other} is under {targets[count]} at C={count}")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    for name in ("int8", "int4"):
        parser.add_argument(f"--{name}", type=Path, metavar="FOLDER", help="a copy from moesaic convert")
    parser.add_argument("--peer", metavar="URL", help="another server with a 4-bit copy; the URL ends in /v1")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = fetch_model(arguments.model)
    folders = {"bfloat16": model.folder, "int8": arguments.int8, "int4": arguments.int4}
    prompts = Prompts(model.folder)
    misses = []
    with contextlib.ExitStack() as stack:
        urls = {"peer": arguments.peer} if arguments.peer else {}
        for name, folder in folders.items():
            if folder:
                serving = stack.enter_context(Serving(str(folder.resolve()), settings=TOPOLOGIES["colocated"]))
                urls[name] = f"{serving.wait_until_ready().http_url}/v1"
        for url in urls.values():
            send(url, prompts.take(2), 4)  # warms up
        best = Limits.measure()
        for count in arguments.concurrency:
            rates: dict[str, list[float]] = {name: [] for name in (*urls, "that turn's limit")}
            for turn in range(arguments.repeats):
                batch = prompts.take(count)
                for name in reversed(urls) if turn % 2 else urls:
                    rates[name].append(tokens_per_s(name, urls[name], batch))
                limits = Limits.measure()
                best = best.or_better(limits)  # one reading may fall in a slow moment
                rates["that turn's limit"].append(limits.tokens_per_s(model, count, PROMPT_TOKENS, OUTPUT_TOKENS))
                print(f"  limits: {limits.bytes_per_s / 1e9:.1f} GB/s, {limits.flops_per_s / 1e9:,.0f} GFLOP/s")
            rates["limit"] = [best.tokens_per_s(model, count, PROMPT_TOKENS, OUTPUT_TOKENS)] * arguments.repeats
            misses += report(count, rates)
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
