"""Watching `serve` open its checkpoint, which takes long the first time, and for ever on a hung disk."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from moesaic.cluster.user_io.terminal import say
from moesaic.protos.process.logs import drain_printing
from moesaic.protos.process.silence import SilenceTimer, progress_count

_TICK_S = 0.2
_EXPLAIN_AFTER_S = 15


@contextlib.contextmanager
def watch_opening(model: str, stall_timeout_s: float) -> Iterator[None]:
    """End the process if the calling thread stalls, since a hung read cannot be interrupted."""
    is_over = threading.Event()
    cpu_clock = time.pthread_getcpuclockid(threading.get_ident())

    def watch() -> None:
        started_s = time.monotonic()
        stall = SilenceTimer(stall_timeout_s, _TICK_S)
        has_explained = False
        while not is_over.wait(stall.tick_s):
            stall.tick()
            stall.note_progress((progress_count(), time.clock_gettime_ns(cpu_clock)))
            if stall.has_expired:
                message = f"reading {model} made no progress for {stall_timeout_s:g} s (stall_timeout_s)"
                print(f"error: {message}", file=sys.stderr)
                drain_printing()
                os._exit(1)
            if time.monotonic() - started_s > _EXPLAIN_AFTER_S and not has_explained:
                has_explained = True
                say("Still downloading or hashing the checkpoint. Only the first start does that.")

    threading.Thread(target=watch, name="opening", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
