"""Load with random kills, freezes, resizes and cancels. No stream may fail or change, and nothing may leak."""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from bench.serving import Serving
from bench.streams import Streams, await_settled, await_true, varied_requests
from moesaic.cluster.config import DEFAULT_MODEL
from moesaic.router.client import Client

_START = {"attention": 2, "experts": 2}
_SLACK = {"threads": 4, "descriptors": 2}  # gRPC's and Ray's pools grow and shrink by themselves


def holdings(serving: Serving, client: Client) -> Counter[str]:
    """What the idle cluster holds. For a role, the most that any of its processes has."""
    status, root = client.status(), psutil.Process(serving.process.pid)
    family = [process for process in root.children(recursive=True) if process.name() != "ray::IDLE"]
    held = Counter({"processes": len(family), "files in /dev/shm": len(list(Path("/dev/shm").iterdir()))})
    held["KV blocks, in millionths"] = round(status.kv_cache_usage * 1e6)
    roles = [("controller", root.pid), ("router", status.routers[0].pid), *((w.role, w.pid) for w in status.workers)]
    for role, pid in roles:
        process, segments = psutil.Process(pid), Path(f"/proc/{pid}/maps").read_text().count("moesaic-link")
        counts = {"threads": process.num_threads(), "descriptors": process.num_fds(), "segments": segments}
        held |= Counter({f"{role} {name}": count for name, count in counts.items()})
    return held


def leaks(before: Counter[str], after: Counter[str]) -> list[str]:
    return [name for name in after if after[name] > before[name] + _SLACK.get(name.split()[-1], 0)]


def disturb(client: Client, rng: random.Random) -> str:
    worker, kind = rng.choice([w for w in client.status().workers if w.pid] or [None]), rng.random()
    if kind < 0.3 or not worker:
        client.scale(attention=rng.randint(1, 3), experts=rng.randint(1, 4))
        return "resizes"
    try:
        os.kill(worker.pid, signal.SIGKILL if kind < 0.8 else signal.SIGSTOP)
        if kind >= 0.8:
            time.sleep(rng.uniform(1, 4))
            os.kill(worker.pid, signal.SIGCONT)
    except ProcessLookupError:
        return "misses"
    return f"{worker.role} {'kills' if kind < 0.8 else 'freezes'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--every-s", type=float, default=15, help="the mean time between events")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, events = random.Random(arguments.seed), Counter[str]()
    settings = {f"{pool}.workers": size for pool, size in _START.items()} | {"attention.kv_cache": 256 << 20}
    with Serving(arguments.model, settings=settings) as serving, Client(serving.wait_until_ready().address) as client:
        prompts = [rng.choices(range(256), k=rng.randrange(4, 40)) for _ in range(8)]
        streams = Streams(client, varied_requests(prompts, 24), cancel_share=0.2)
        with streams:
            streams.await_turn()
        before, until_s = holdings(serving, client), time.monotonic() + 60 * arguments.minutes
        with streams:
            while time.monotonic() < until_s:
                time.sleep(rng.uniform(0, 2 * arguments.every_s))
                events[disturb(client, rng)] += 1
            client.scale(**_START)
            time.sleep(2)  # for the last kill to be noticed
            await_settled(client)
            streams.await_turn()
        try:
            await_true(lambda: not leaks(before, holdings(serving, client)), 60)
        finally:
            after = holdings(serving, client)
            print(", ".join(f"{count} {name}" for name, count in sorted(events.items())))
            print(f"{streams.whole} streams ended whole, {streams.cancelled} were cancelled, {len(streams.faults)} not")
            print("; ".join(f"{name}: {before[name]} then {after[name]}" for name in sorted(before | after)))
            print(*[line for line in serving.output.splitlines() if "Traceback" in line], *streams.faults, sep="\n")
    sys.exit(bool(streams.faults))


if __name__ == "__main__":
    main()
