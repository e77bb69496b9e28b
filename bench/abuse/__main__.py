"""Each limit at, just past and at ten times its value: the status, the time, the growth of each process, and the
longest pause of another stream. Run it under a cap on memory, so that a fault cannot take the machine down.
"""

import argparse
import contextlib
import resource
import sys
import tempfile
from pathlib import Path

from bench.abuse.measurements import CHILDREN, Bystander, growth_bytes
from bench.abuse.trials import Result, Trial, is_refusal, trials
from bench.chaos.tiny import write_tiny_granite
from bench.harness.checked_streams import await_true
from bench.serving import Serving
from moesaic.cluster.machine.limits import usable_bytes
from moesaic.protos.process.network import Address
from moesaic.router.client import Client

MOST_REFUSAL_S = 1.0
MOST_GROWTH_BYTES = 200 << 20
MOST_PAUSE_S = 0.25
_MAX_REQUESTS = 1000
_SETTINGS = {"max_model_len": 1 << 16, "attention.kv_cache": "64MiB", "router.max_requests": _MAX_REQUESTS}
_SETTINGS |= {"attention.workers": 1, "experts.workers": 1}
_PROCESSES = ["router", CHILDREN, "attention", "expert"]


def _misses(trial: Trial, size: int, result: Result, growth: dict[str, int], pause_s: float) -> list[str]:
    misses = [f"{name} grew by {grown >> 20} MiB" for name, grown in growth.items() if grown > MOST_GROWTH_BYTES]
    if pause_s > MOST_PAUSE_S:
        misses.append(f"a pause of {pause_s:.2f} s")
    if any(status.startswith("5") or status in ("INTERNAL", "UNKNOWN") for status in result.statuses):
        misses.append("a server error")
    if trial.is_one_request and size > trial.limit:
        if not all(map(is_refusal, result.statuses)):
            misses.append("no refusal")
        elif result.seconds > MOST_REFUSAL_S:
            misses.append(f"a refusal after {result.seconds:.2f} s")
    return [f"{trial.name} at {size:,}: {miss}" for miss in misses]


def _run(serving: Serving, client: Client, only: str) -> list[str]:
    status = client.status()
    pids = {"router": status.routers[0].pid} | {worker.role: worker.pid for worker in status.workers}
    http, grpc = (_address(text) for text in (status.http_address, serving.address))
    print(f"| input | size | status | s | {' | '.join(f'{name}, MiB' for name in _PROCESSES)} | pause, s |")
    print("|---" * (5 + len(_PROCESSES)) + "|")
    misses = []
    with contextlib.closing(Bystander(serving.address)) as bystander:
        for trial in trials(http, grpc, status.max_model_len, _MAX_REQUESTS):
            for size in (trial.limit, trial.limit + 1, 10 * trial.limit) if only in trial.name else ():
                send = trial.prepare(size)
                bystander.longest_pause_s()
                with growth_bytes(pids, pids["router"]) as growth:
                    result = send()
                    await_true(lambda: _is_quiet(client))
                pause_s = bystander.longest_pause_s()
                statuses = ", ".join(
                    f"{count} x {name}".removeprefix("1 x ") for name, count in result.statuses.items()
                )
                grown = " | ".join(str(max(growth[name], 0) >> 20) for name in _PROCESSES)
                print(f"| {trial.name} | {size:,} | {statuses} | {result.seconds:.2f} | {grown} | {pause_s:.2f} |")
                misses += _misses(trial, size, result, growth, pause_s)
    return misses


def _address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    return Address(host, int(port))


def _is_quiet(client: Client) -> bool:
    status = client.status()
    return status.requests_running + status.requests_waiting <= 1  # the bystander's


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.abuse", description=__doc__)
    parser.add_argument("--model", help="default: Granite's tokenizer and template, on one tiny layer")
    parser.add_argument("--only", default="", metavar="TEXT", help="the inputs whose name has this text")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 20_000),) * 2)
    print(f"The cluster and its clients may take {usable_bytes() / (1 << 30):.1f} GiB.")
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or str(write_tiny_granite(Path(folder), num_hidden_layers=1))
        with Serving(model, settings=_SETTINGS) as serving, Client(serving.wait_until_ready().address) as client:
            misses = _run(serving, client, arguments.only)
    if misses:
        sys.exit("Missed:\n" + "\n".join(misses))


if __name__ == "__main__":
    main()
