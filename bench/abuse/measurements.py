"""What a trial does to the cluster's memory, and to another client's stream."""

import contextlib
import multiprocessing
import threading
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from moesaic.router.client import Client

_SAMPLE_S = 0.02
CHILDREN = "children"


class Bystander:
    """A process that streams without end, and keeps the longest time that it has waited for a stream's next token."""

    def __init__(self, address: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_stream, args=(address, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def longest_pause_s(self) -> float:
        """The longest pause since the last call. It raises EOFError if the stream has failed."""
        self._pipe.send(None)
        pause_s: float = self._pipe.recv()
        return pause_s

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _stream(address: str, pipe: Connection) -> None:
    """Stream until asked for the longest pause, and answer once a new stream has begun, so no trial sees one end."""
    with Client(address) as client:
        longest_s = 0.0
        is_asked = False
        while True:
            stream = client.stream([5], ignore_eos=True, temperature=0)
            next(stream)
            if is_asked:
                pipe.send(longest_s)
                longest_s = 0.0
                is_asked = False
            last_s = time.monotonic()
            for _ in stream:
                now_s = time.monotonic()
                longest_s = max(longest_s, now_s - last_s)
                last_s = now_s
                is_asked = pipe.poll()
                if is_asked:
                    pipe.recv()
                    break
            stream.close()


@contextlib.contextmanager
def growth_bytes(pids: Mapping[str, int], router_pid: int) -> Iterator[dict[str, int]]:
    """When the block ends, the result has each process's peak resident memory in it, less what it had before.

    For the router's children it has the largest. One that is new is compared with the template that forked it.
    """
    router = psutil.Process(router_pid)
    before = {pid: _reset_peak(pid) for pid in [*pids.values(), *(one.pid for one in router.children(recursive=True))]}
    growth = dict.fromkeys([*pids, CHILDREN], 0)
    templates = [template for root in router.children() for template in root.children()]
    is_over = threading.Event()

    def watch_children() -> None:
        while not is_over.wait(_SAMPLE_S):
            for template in templates:
                for pid in (child.pid for child in template.children()):
                    with contextlib.suppress(OSError, StopIteration):  # it has just ended
                        growth[CHILDREN] = max(growth[CHILDREN], _peak(pid) - before.get(pid, before[template.pid]))

    watcher = threading.Thread(target=watch_children)
    watcher.start()
    try:
        yield growth
    finally:
        time.sleep(2 * _SAMPLE_S)
        is_over.set()
        watcher.join()
    growth |= {name: _peak(pid) - before[pid] for name, pid in pids.items()}


def _reset_peak(pid: int) -> int:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return _peak(pid)


def _peak(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM:"))
