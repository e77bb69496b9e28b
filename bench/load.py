"""Load a running cluster over gRPC, and report throughput and latency percentiles.

By default it runs the standard workload: C requests at once, for C = 1, 8 and 32. With --qps, requests arrive as a
Poisson process, whether or not earlier ones have finished.
"""

import argparse
import asyncio
import itertools
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bench.harness.workload import OUTPUT_TOKENS, PROMPT_TOKENS, Prompts
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.client import DEFAULT_ADDRESS, AsyncClient, Client, MoesaicError


@dataclass
class Trace:
    """One request. Times count from the start of the run."""

    due_s: float
    token_times_s: list[float] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Run:
    traces: list[Trace]
    wall_s: float

    @property
    def errors(self) -> Counter[str]:
        return Counter(trace.error for trace in self.traces if trace.error)

    @property
    def tokens_per_s(self) -> float:
        """Output tokens of the requests that succeeded, over the whole run, prefill included."""
        return sum(len(trace.token_times_s) for trace in self.traces if not trace.error) / self.wall_s

    def describe(self) -> str:
        served = [trace for trace in self.traces if not trace.error]
        failures = "".join(f", {count} {name}" for name, count in self.errors.items())
        lines = [f"{self.tokens_per_s:.1f} tokens/s, {len(served) / self.wall_s:.2f} requests/s{failures}"]
        latencies: dict[str, list[float]] = {
            "first token": [trace.token_times_s[0] - trace.due_s for trace in served],
            "between tokens": [gap for trace in served for gap in np.diff(trace.token_times_s)],
            "whole request": [trace.token_times_s[-1] - trace.due_s for trace in served],
        }
        for name, values in latencies.items():
            if values:
                cells = "".join(f"  p{p} {np.percentile(values, p) * 1000:8.1f}" for p in (50, 90, 99))
                lines.append(f"  {name:<15}{cells}  ms")
        return "\n".join(lines)


def poisson_arrivals(count: int, qps: float, seed: int) -> list[float]:
    draws = random.Random(seed)
    return list(itertools.accumulate(draws.expovariate(qps) for _ in range(count)))


def send(address: str, prompts: Sequence[list[int]], output_tokens: int, due_s: Sequence[float] | None = None) -> Run:
    """Send each prompt when it is due, by default at once. Latencies count from then, even if the sender is late."""

    async def request(client: AsyncClient, prompt: list[int], trace: Trace, start_s: float) -> None:
        await asyncio.sleep(start_s + trace.due_s - time.perf_counter())
        try:
            async for reply in client.stream(prompt, max_tokens=output_tokens, temperature=0, ignore_eos=True):
                trace.token_times_s += [time.perf_counter() - start_s] * len(reply.token_ids)
        except MoesaicError as error:
            trace.error = type(error).__name__

    async def run() -> Run:
        traces = [Trace(due) for due in due_s or [0.0] * len(prompts)]
        async with AsyncClient(address) as client:
            await client.describe()  # connects
            start_s = time.perf_counter()
            await asyncio.gather(*(request(client, *pair, start_s) for pair in zip(prompts, traces, strict=True)))
            return Run(traces, time.perf_counter() - start_s)

    return asyncio.run(run())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default=DEFAULT_ADDRESS)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--qps", type=float, help="the rate of Poisson arrivals")
    parser.add_argument("--requests", type=int, default=50, help="how many arrive, with --qps")
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--output-tokens", type=int, default=OUTPUT_TOKENS)
    arguments = parser.parse_args()
    for name, value in vars(arguments).items():
        if name != "address" and value is not None and np.min(value) <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")

    with Client(arguments.address) as client:
        model = fetch_model(client.describe().name)
    prompts = Prompts(model.folder, arguments.prompt_tokens)  # unseeded: the cluster may have cached an earlier run's
    if arguments.qps:
        due_s = poisson_arrivals(arguments.requests, arguments.qps, seed=0)
        run = send(arguments.address, prompts.take(len(due_s)), arguments.output_tokens, due_s)
        print(f"Poisson at {arguments.qps:g} requests/s: {run.describe()}")
        return
    for concurrency in arguments.concurrency:
        run = send(arguments.address, prompts.take(concurrency), arguments.output_tokens)
        print(f"C={concurrency}: {run.describe()}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except MoesaicError as error:
        sys.exit(f"error: {error}")
