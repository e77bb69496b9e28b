"""Kills and freezes workers under open streams, and reports each stream's bits and the longest pause between tokens."""

import argparse
import os
import signal
import time
from collections.abc import Callable

from bench.harness.checked_streams import Streams, await_settled, await_true, kill, ready_workers, varied_requests
from bench.harness.misses import exit_if_missed
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.router.client import Client

WITH_COPY_S, WITHOUT_COPY_S, SILENT_S, RESUMED_S = 0.2, 2.0, 3.0, 1.0
_FROZEN_S = 5
_FAULT_AT = 4  # tokens into every stream
_TEXTS = ["The history of the bicycle begins", "To bake a loaf of bread, first", "Rain falls when", "A good map shows"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=48, help="of each stream")
    parser.add_argument("--no-targets", action="store_true", help="check only that no stream fails or changes")


class Trials:
    def __init__(self, client: Client, arguments: argparse.Namespace) -> None:
        self._client, self._has_targets = client, not arguments.no_targets
        self._streams = Streams(client, varied_requests(_TEXTS, arguments.tokens))
        self._misses: list[str] = []
        self.run("nothing happens", lambda: None)

    def run(self, name: str, fault: Callable[[], int | None], target_s: float | None = None) -> None:
        """`fault` returns the id of a process that it has ended, if any."""
        with self._streams as streams:
            await_true(lambda: min(streams.tokens) >= _FAULT_AT)
            streams.longest_pause_s = 0
            ended = fault()
        print(
            f"{name}: {streams.longest_pause_s:.2f} s" + (f" (target {target_s:.2f})" if target_s else ""), flush=True
        )
        if self._has_targets and target_s and streams.longest_pause_s > target_s:
            self._misses.append(name)
        await_settled(self._client, without=ended or 0)

    def report(self) -> list[str]:
        """Print what became of the streams, and return the faults and missed targets."""
        print(f"{self._streams.whole} streams ended whole; {len(self._streams.faults)} failed or changed.")
        return [*self._streams.faults, *self._misses]


def freeze(client: Client, role: str, seconds: float = _FROZEN_S) -> None:
    os.kill(pid := ready_workers(client, role)[0].pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.kill(pid, signal.SIGCONT)


def prefill_s(client: Client) -> float:
    """Of as many tokens as one of the two attention workers has when it is lost."""
    tokens = sum(len(client.tokenize(text)) + _FAULT_AT for text in _TEXTS) // 2
    started_s = time.monotonic()
    client.generate(list(range(100, 100 + tokens)), max_tokens=1)
    return time.monotonic() - started_s


def measure(arguments: argparse.Namespace, copies: int) -> Trials:
    settings = {"attention.workers": copies, "experts.workers": 2, "experts.copies": copies}
    print(settings)
    with Serving(arguments.model, settings=settings) as serving, Client(serving.wait_until_ready().address) as client:
        trials = Trials(client, arguments)
        trials.run("an expert worker is frozen", lambda: freeze(client, "expert"), SILENT_S)
        killed_s = WITH_COPY_S if copies > 1 else WITHOUT_COPY_S
        trials.run("an expert worker is killed", lambda: kill(client, "expert"), killed_s)
        if copies > 1:
            trials.run("an attention worker is frozen", lambda: freeze(client, "attention"), SILENT_S)
            trials.run(
                "an attention worker is killed", lambda: kill(client, "attention"), RESUMED_S + prefill_s(client)
            )
        else:
            trials.run("the only attention worker is killed", lambda: kill(client, "attention"))
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--copies", type=int, nargs="+", choices=(1, 2), default=(2, 1), help="and attention workers")
    arguments = parser.parse_args()
    exit_if_missed([problem for copies in arguments.copies for problem in measure(arguments, copies).report()])


if __name__ == "__main__":
    main()
