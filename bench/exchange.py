"""The cost of one layer's exchange at Granite's widths, on each kind of link, with peers that compute nothing.

With --baseline, release 0.1.0 is measured in turns with this one.
"""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.harness.misses import exit_if_missed

PEERS, ROWS = (2, 4, 8, 16), (1, 32)
LINKS = {"now": ("shm", "tcp", "gloo"), "0.1.0": ("shm", "gloo")}
REPLACES = {"shm": "shm", "tcp": "gloo"}
MOST_SHARE, TARGET_PEERS = 1 / 3, (2, 16)


@contextlib.contextmanager
def timer(python: str) -> Iterator[Callable[[str, int, int], float]]:
    script = Path(__file__).parent / "harness" / "exchange_timer.py"
    with subprocess.Popen([python, "-P", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def layer_s(link: str, peers: int, rows: int) -> float:
            assert process.stdout
            print(link, peers, rows, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield layer_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON", help="the Python of an environment with release 0.1.0")
    parser.add_argument("--peers", type=int, nargs="+", default=PEERS, choices=range(1, 17), metavar="N")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, choices=range(1, 33), metavar="N")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    pythons = {"now": sys.executable} | ({"0.1.0": arguments.baseline} if arguments.baseline else {})
    cases = [(release, link) for release in pythons for link in LINKS[release]]
    samples = defaultdict(list)
    with contextlib.ExitStack() as stack:
        timers = {release: stack.enter_context(timer(python)) for release, python in pythons.items()}
        for rows, peers, turn in itertools.product(arguments.rows, arguments.peers, range(arguments.repeats)):
            for release, link in reversed(cases) if turn % 2 else cases:
                samples[release, link, rows, peers].append(timers[release](link, peers, rows))
    times_s = {case: statistics.median(own) for case, own in samples.items()}

    print("| microseconds for a layer", *(f"{peers} peers" for peers in arguments.peers), sep=" | ", end=" |\n")
    print("|---" * (len(arguments.peers) + 1) + "|")
    for rows, (release, link) in itertools.product(arguments.rows, cases):
        cells = [f"{times_s[release, link, rows, peers] * 1e6:.0f}" for peers in arguments.peers]
        print(f"| `{link}`, {release}, {rows} rows", *cells, sep=" | ", end=" |\n")
    misses = []
    for (link, old), peers in itertools.product(REPLACES.items(), TARGET_PEERS):
        if ("0.1.0", old, 1, peers) in times_s:
            share = times_s["now", link, 1, peers] / times_s["0.1.0", old, 1, peers]
            print(line := f"{link} with {peers} peers and one row takes {share:.2f} of the time of 0.1.0's {old}")
            misses += [line] if share > MOST_SHARE else []
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
