"""The standard workload on Moesaic and on transformers, in one run, checked against the speed targets."""

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.harness.grpc_load import send
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from bench.serving import TOPOLOGIES, Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model

TARGET_RATIOS = {1: 3.0, 32: 2.0}  # of colocated to transformers, by concurrency
TARGET_START_UP_S = 20

Engine = Callable[[list[list[int]], int], float]  # (prompts, output tokens) -> tokens/s


def moesaic_rate(address: str, prompts: list[list[int]], output_tokens: int) -> float:
    run = send(address, prompts, output_tokens)
    if run.errors:
        raise RuntimeError(f"requests failed: {run.errors}")
    return run.tokens_per_s


def load_transformers(folder: Path, dtype: str) -> Engine:
    """Its `generate` on one batch, in this process, so it pays for no server."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def rate(prompts: list[list[int]], output_tokens: int) -> float:
        ids, start_s = torch.tensor(prompts), time.perf_counter()
        lengths = {"min_new_tokens": output_tokens, "max_new_tokens": output_tokens}
        out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return float(out.numel() - ids.numel()) / (time.perf_counter() - start_s)

    return rate


def measure(engines: dict[str, Engine], prompts: Prompts, concurrency: int, repeats: int) -> dict[str, float]:
    """Each engine's median. They take turns on the same prompts, so that drift in the machine hits all alike."""
    batches = [prompts.take(concurrency) for _ in range(repeats)]
    rounds = [{name: engine(batch, OUTPUT_TOKENS) for name, engine in engines.items()} for batch in batches]
    return {name: statistics.median(rates[name] for rates in rounds) for name in engines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    folder = fetch_model(arguments.model).folder
    prompts, misses = Prompts(folder, seed=0), []

    with contextlib.ExitStack() as stack:
        engines: dict[str, Engine] = {}
        for name, settings in TOPOLOGIES.items():
            serving = stack.enter_context(Serving(str(folder), settings=settings)).wait_until_ready()
            engines[name] = partial(moesaic_rate, serving.address)
            print(f"{name} starts in {serving.start_up_s:.1f} s", flush=True)
            if serving.start_up_s > TARGET_START_UP_S:
                misses.append(f"{name} took more than {TARGET_START_UP_S} s to start")
        # Without bfloat16 instructions transformers is faster in float32, so it gets the better of the two.
        peers = {f"transformers {dtype}": load_transformers(folder, dtype) for dtype in ("bfloat16", "float32")}
        engines |= peers
        for engine in engines.values():
            engine(prompts.take(1), 4)  # warms up

        print(f"\n| tokens/s | {' | '.join(engines)} | colocated / best transformers |")
        print("|---" * (len(engines) + 2) + "|")
        for concurrency in arguments.concurrency:
            rates = measure(engines, prompts, concurrency, arguments.repeats)
            ratio = rates["colocated"] / max(rates[name] for name in peers)
            print(
                f"| C={concurrency} | {' | '.join(f'{rate:.1f}' for rate in rates.values())} | {ratio:.2f} |",
                flush=True,
            )
            if ratio < TARGET_RATIOS.get(concurrency, 0):
                misses.append(f"C={concurrency} is below {TARGET_RATIOS[concurrency]} times transformers")
    if misses:
        sys.exit(f"\nMissed: {'; '.join(misses)}.")
    print("\nEvery target is met.")


if __name__ == "__main__":
    main()
