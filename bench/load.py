"""Load a running cluster over gRPC, and report throughput and latency percentiles.

By default it runs the standard workload: C requests at once, for C = 1, 8 and 32. With --qps, requests arrive as a
Poisson process, whether or not earlier ones have finished.
"""

import argparse
import sys

import numpy as np

from bench.harness.grpc_load import poisson_arrivals, send
from bench.harness.workload import OUTPUT_TOKENS, PROMPT_TOKENS, Prompts
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.client import DEFAULT_ADDRESS, Client, MoesaicError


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
