"""Kills routers at random under the Python client, and reports each stream's bits and the longest pause in a stream."""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench.chaos.tiny import write_tiny_granite
from bench.harness.checked_streams import Request, Streams, await_true, varied_requests
from bench.harness.misses import exit_if_missed
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.protos.admin_pb2 import RouterStatus
from moesaic.router.client import Client, UnavailableError

TARGET_S = 1.0
_CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima", "Cairo"]}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _CITY}}]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.router_loss", description=__doc__)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", default=DEFAULT_MODEL)
    model.add_argument("--tiny", action="store_true", help="Granite's layers, experts and tokenizer, with tiny weights")
    parser.add_argument("--routers", type=int, choices=range(2, 9), default=2, metavar="2..8")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=48, help="of each stream")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-targets", action="store_true", help="check only that no stream fails or changes")
    return parser.parse_args()


def _requests(tokens: int) -> list[Request]:
    question = [{"role": "user", "content": "What is the weather in Oslo, in Lima and in Cairo?"}]
    numbers = {"type": "array", "items": {"type": "integer"}, "minItems": tokens}
    return [
        *varied_requests(["The history of the bicycle begins", "Rain falls when"], tokens),
        (question, {"tools": _TOOLS, "tool_choice": "required", "max_tokens": tokens, "seed": 2}),
        ("Some primes:", {"json_schema": numbers, "max_tokens": tokens, "seed": 3, "logprobs": 2}),
    ]


class Trials:
    """Each trial runs all the streams through a new client, whose first address is that of the router to be killed."""

    def __init__(self, client: Client, tokens: int, seed: int) -> None:
        self.streams = Streams(client, _requests(tokens))
        self._client = client
        self._tokens = tokens
        self._rng = random.Random(seed)

    def undisturbed(self) -> float:
        self.streams.client = self._client
        with self.streams:
            self.streams.await_turn()
        return self.streams.longest_pause_s

    def kill_one_of_several(self) -> float:
        """The streams go on until the replacement serves, so the pause includes what its start costs them."""
        routers = list(self._client.status().routers)
        self._rng.shuffle(routers)
        with self._client_of(routers), self.streams:
            self._kill_in_mid_stream(routers[0])
            _await_replacement(routers[0])
        return self.streams.longest_pause_s

    def kill_the_only_address(self) -> float:
        router = self._rng.choice(self._client.status().routers)
        with self._client_of([router]), self.streams:
            await_true(lambda: min(self.streams.tokens))
            self.streams.start_no_more()  # a new call to a dead address fails at once
            os.kill(router.pid, signal.SIGKILL)
        return self.streams.longest_pause_s

    def _client_of(self, routers: Sequence[RouterStatus]) -> Client:
        self.streams.client = Client([router.grpc_address for router in routers])
        return self.streams.client

    def _kill_in_mid_stream(self, router: RouterStatus) -> None:
        tokens = self._rng.randint(1, self._tokens // 2)
        await_true(lambda: max(self.streams.tokens) >= tokens)
        time.sleep(self._rng.uniform(0, 0.1))
        os.kill(router.pid, signal.SIGKILL)


def _await_replacement(killed: RouterStatus) -> None:
    def serves() -> bool:
        try:
            status = client.status()
        except UnavailableError:
            return False
        return status.ready and any(one.id == killed.id and one.pid != killed.pid for one in status.routers)

    with Client(killed.grpc_address) as client:
        await_true(serves)


def measure(client: Client, arguments: argparse.Namespace) -> list[str]:
    """Print the results, and return the faults and missed targets."""
    trials = Trials(client, arguments.tokens, arguments.seed)
    print(f"nothing happens: {trials.undisturbed():.2f} s", flush=True)
    pauses_s = []
    for number in range(1, arguments.kills + 1):
        pauses_s.append(trials.kill_one_of_several())
        print(f"kill {number}, with another router up: {pauses_s[-1]:.2f} s", flush=True)
        await_true(lambda: len(client.status().routers) == arguments.routers)
    longest_s = max(pauses_s, default=0)
    print(f"longest {longest_s:.2f} s (target {TARGET_S:.2f}), median {statistics.median(pauses_s or [0]):.2f} s")
    print(f"the client's only router is killed and replaced: {trials.kill_the_only_address():.2f} s")
    print(f"{trials.streams.whole} streams ended whole; {len(trials.streams.faults)} failed or changed.")
    is_missed = longest_s >= TARGET_S and not arguments.no_targets
    return [*trials.streams.faults, *(["the pause with another router up"] if is_missed else [])]


def main() -> None:
    arguments = _parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_granite(Path(folder)) if arguments.tiny else arguments.model
        model = Path(model).resolve() if Path(model).exists() else model  # `serve` runs in another folder
        with Serving(str(model), settings={"router.replicas": arguments.routers}) as serving:
            with Client(serving.wait_until_ready().address) as first:
                await_true(lambda: len(first.status().routers) == arguments.routers)
                addresses = [router.grpc_address for router in first.status().routers]
            with Client(addresses) as client:
                problems = measure(client, arguments)
    exit_if_missed(problems)


if __name__ == "__main__":
    main()
