"""The CPU that an idle cluster uses, beside that of a Ray with as many actors that do nothing."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from typing import Any

import psutil

from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.runtime.ray_session import embedded_ray
from moesaic.router.client import Client

MOST_CORES = 0.02
SETTLE_S, WINDOW_S, WINDOWS = 5, 8, 3
ACTORS = 4  # the default layout's router and three workers


class Nothing:
    def answer(self) -> None:
        pass


def run_bare_ray() -> None:
    with embedded_ray():
        import ray

        actor_class: Any = ray.remote(num_cpus=0)(Nothing)
        actors = [actor_class.remote() for _ in range(ACTORS)]
        ray.get([actor.answer.remote() for actor in actors])
        print(flush=True)
        sys.stdin.read()


def cpu_s(pid: int) -> float:
    """Of a process and its descendants, by their own clocks: /proc counts in ticks, which miss most short wake-ups."""
    root = psutil.Process(pid)
    return sum(time.clock_gettime(~own.pid << 3 | 2) for own in (root, *root.children(recursive=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bare-ray", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.bare_ray:
        run_bare_ray()
        return
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "bench.idle", "--bare-ray"]
        bare = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert bare.stdout
        bare.stdout.readline()
        serving = stack.enter_context(Serving(arguments.model)).wait_until_ready()
        with Client(serving.address) as client:
            client.generate([1], max_tokens=2)
        time.sleep(SETTLE_S)
        windows = []
        for _ in range(WINDOWS):
            before = {pid: cpu_s(pid) for pid in (serving.process.pid, bare.pid)}
            time.sleep(WINDOW_S)
            windows.append([(cpu_s(pid) - used_s) / WINDOW_S for pid, used_s in before.items()])
    whole, rays = map(statistics.median, zip(*windows, strict=True))
    print(f"The cluster uses {whole:.1%} of a core, and Ray with {ACTORS} empty actors {rays:.1%}.")
    if whole >= MOST_CORES:
        sys.exit(f"Missed: under {MOST_CORES:.0%} for the whole cluster.")


if __name__ == "__main__":
    main()
