"""Replaces a model by its int8 copy under steady load, splits the requests between the two, and rolls back."""

import argparse
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from bench.harness.checked_streams import Request, await_true, bits, varied_requests
from bench.harness.misses import exit_if_missed
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.router.client import Client, MoesaicError

NAME = "chat"
PROMPTS = ["The history of the bicycle begins", "Rain falls when", "To bake bread, first", "The largest ocean is"]
SPLIT_REQUESTS = 200


class Load:
    """Requests one after the other on each of several threads, and a new connection to each port every 20 ms."""

    def __init__(self, address: str, requests: Sequence[Request]) -> None:
        self.client = Client(address, resume_timeout_s=0)
        self.answers: list[tuple[int, str, tuple[object, ...]]] = []  # the request, its deployment, and its bits
        self.failures: list[str] = []
        self.connections = 0
        self._requests = requests
        self._ports = [address, self.client.status().http_address]
        self._has_ended = threading.Event()
        self._threads = [threading.Thread(target=self._repeat, args=(index,)) for index in range(len(requests))]
        self._threads.append(threading.Thread(target=self._keep_connecting))

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_ended.set()
        for thread in self._threads:
            thread.join()
        self.client.close()

    def await_answers(self, count: int) -> None:
        wanted = len(self.answers) + count
        await_true(lambda: len(self.answers) >= wanted, 600)

    def _repeat(self, index: int) -> None:
        prompt, options = self._requests[index]
        while not self._has_ended.is_set():
            try:
                reply = self.client.generate(prompt, **options)
                self.answers.append((index, reply.deployment, bits(reply)))
            except MoesaicError as error:
                self.failures.append(f"a request failed: {error}")
                time.sleep(0.1)

    def _keep_connecting(self) -> None:
        while not self._has_ended.wait(0.02):
            for host, _, port in (address.rpartition(":") for address in self._ports):
                try:
                    socket.create_connection((host, int(port)), timeout=10).close()
                    self.connections += 1
                except OSError as error:
                    self.failures.append(f"a connection failed: {error}")


def moesaic(*arguments: object) -> None:
    print(f"$ moesaic {' '.join(map(str, arguments))}", flush=True)
    started_s = time.monotonic()
    subprocess.run([sys.executable, "-m", "moesaic.cluster", *map(str, arguments)], check=True)
    print(f"({time.monotonic() - started_s:.1f} s)\n", flush=True)


def expected_bits(model: str, settings: dict[str, object], requests: Sequence[Request]) -> list[tuple[object, ...]]:
    """From a cluster that has only this model, and one request at a time."""
    with Serving(model, settings=settings) as serving, Client(serving.wait_until_ready().address) as client:
        return [bits(client.generate(prompt, **options)) for prompt, options in requests]


def run(model: str, copy: str, settings: dict[str, object], tokens: int) -> list[str]:
    requests = varied_requests(PROMPTS, tokens)
    expected = [expected_bits(own, settings, requests) for own in (model, copy)]
    with Serving(model, settings=settings | {"router.model_name": NAME}) as serving:
        address = f"--address={serving.wait_until_ready().address}"
        with Load(serving.address, requests) as load:
            load.await_answers(len(requests))
            moesaic("deploy", copy, f"--name={NAME}", "--share=0.1", address)
            split = Counter(load.client.generate("a", max_tokens=1).deployment for _ in range(SPLIT_REQUESTS))
            load.await_answers(len(requests))
            moesaic("deploy", copy, address)
            await_true(lambda: len(load.client.status().deployments) == 1)
            load.await_answers(2 * len(requests))
            moesaic("deploy", model, f"--name={NAME}", address)
            await_true(lambda: len(load.client.status().deployments) == 1)
            load.await_answers(2 * len(requests))
    weights = {f"{NAME}@1": expected[0], f"{NAME}@2": expected[1]}
    changed = [own for index, own, actual in load.answers if actual != weights.get(own, expected[0])[index]]
    streams = Counter(own for _, own, _ in load.answers)
    print(f"With a share of 0.1, {SPLIT_REQUESTS} requests went to {dict(split)}.")
    print(f"Streams by deployment: {dict(streams)}. {len(changed)} had other bits than their weights give.")
    print(f"{load.connections:,} connections were made, and {len(load.failures)} requests or connections failed.")
    misses = [*load.failures[:5], *(f"a stream of {own} changed" for own in changed[:5])]
    if len(streams) != 3 or expected[0] == expected[1]:
        misses.append("the three deployments did not all answer, or the two checkpoints give the same bits")
    if not 0.03 <= split[f"{NAME}@2"] / SPLIT_REQUESTS <= 0.18:
        misses.append("the split is far from 90 to 10")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rollout", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--copy", type=Path, help="its int8 copy, if there is one already")
    parser.add_argument("--expert-workers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32, help="of each stream")
    arguments = parser.parse_args()
    settings: dict[str, object] = {"experts.workers": arguments.expert_workers, "log.level": "warning"}
    with tempfile.TemporaryDirectory() as folder:
        copy = arguments.copy or Path(folder, "int8")
        if not arguments.copy:
            moesaic("convert", arguments.model, copy, "--quantization=int8")
        exit_if_missed(run(arguments.model, str(copy.resolve()), settings, arguments.tokens))


if __name__ == "__main__":
    main()
