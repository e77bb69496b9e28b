"""Four attention workers on one expert worker, with and without merged calls, in turns."""

import contextlib
import statistics
import sys
import time

from bench.harness.grpc_load import Run, send
from bench.harness.workload import Prompts
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.client import Client

WORKERS, REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS, REPEATS = 4, 16, 4, 16, 3
LEAST_ROWS_RATIO, LEAST_SPEED_RATIO = 2, 1.3
_STAGGER_S = 0.07  # so that the workers do not begin in step
_STATUS_AGE_S = 5  # at most


def measure(address: str, prompts: list[list[int]]) -> Run:
    run = send(address, prompts, OUTPUT_TOKENS, [index * _STAGGER_S for index in range(len(prompts))])
    print(f"  {address}: {run.tokens_per_s:.1f} tokens/s", file=sys.stderr)
    if run.errors:
        sys.exit(f"error: requests failed: {dict(run.errors)}")
    return run


def rows_per_pass(address: str) -> float:
    with Client(address) as client:
        [worker] = [worker for worker in client.status().workers if worker.role == "expert"]
    return worker.expert_rows / worker.expert_passes


def main() -> None:
    prompts = Prompts(fetch_model(DEFAULT_MODEL).folder, seed=0)
    pools = {"attention.workers": WORKERS, "experts.workers": 1, "attention.kv_cache": "64MiB"}
    with contextlib.ExitStack() as stack:
        clusters = [stack.enter_context(Serving(settings=pools | {"experts.merge_calls": on})) for on in (False, True)]
        addresses = [cluster.wait_until_ready().address for cluster in clusters]
        batches = [[prompt[:PROMPT_TOKENS] for prompt in prompts.take(REQUESTS)] for _ in range(REPEATS)]
        rounds = [[measure(address, batch).tokens_per_s for address in addresses] for batch in batches]
        time.sleep(_STATUS_AGE_S)
        rows, rates = list(map(rows_per_pass, addresses)), list(map(statistics.median, zip(*rounds, strict=True)))
    for name, own_rows, rate in zip(("apart", "merged"), rows, rates, strict=True):
        print(f"{name}: {own_rows:.2f} rows for each pass over an expert, {rate:.1f} tokens/s")
    print(f"merged / apart: {rows[1] / rows[0]:.2f} times the rows, {rates[1] / rates[0]:.2f} times the tokens/s")
    sys.exit(rows[1] < LEAST_ROWS_RATIO * rows[0] or rates[1] < LEAST_SPEED_RATIO * rates[0])


if __name__ == "__main__":
    main()
