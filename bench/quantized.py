"""The standard workload, colocated, on a model and on its quantized copies. The servers take turns."""

import argparse
import contextlib
import statistics

from bench.harness.misses import exit_if_missed
from bench.harness.openai_client import send
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from bench.serving import TOPOLOGIES, Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model

PEER_TARGET = 1.2  # for the last copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("copies", nargs="+", help="absolute paths of folders from moesaic convert")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peer", metavar="URL", help="another server, which takes part at C=1; the URL ends in /v1")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    prompts, misses = Prompts(fetch_model(arguments.model).folder), []
    with contextlib.ExitStack() as stack:
        urls = {}
        for name in (arguments.model, *arguments.copies):
            serving = stack.enter_context(Serving(name, settings=TOPOLOGIES["colocated"]))
            urls[name] = f"{serving.wait_until_ready().http_url}/v1"
            send(urls[name], prompts.take(2), 4)  # warms up
        for count in arguments.concurrency:
            own = urls | ({"peer": arguments.peer} if arguments.peer and count == 1 else {})
            runs: dict[str, list[float]] = {name: [] for name in own}
            for turn in range(arguments.repeats):
                batch = prompts.take(count)
                for name in reversed(own) if turn % 2 else own:
                    runs[name].append(send(own[name], batch, OUTPUT_TOKENS).tokens_per_s)
            rates = {name: statistics.median(rates) for name, rates in runs.items()}
            print(f"C={count}:", ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()), flush=True)
            misses += [f"{name} at C={count}" for name in arguments.copies if rates[name] <= rates[arguments.model]]
            if rates[arguments.copies[-1]] < PEER_TARGET * rates.get("peer", 0):
                misses.append(f"{PEER_TARGET} times the peer")
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
