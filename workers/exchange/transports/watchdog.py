"""Noticing the waits that can end only by an abort."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from moesaic.protos.process.silence import SilenceTimer


class Watchdog:
    """A thread that checks other threads' waits at every tick, and calls `abort` once one of them is hopeless."""

    def __init__(self, tick_s: float, on_tick: Callable[[], None], abort: Callable[[], None]) -> None:
        self._tick_s = tick_s
        self._checks: set[Callable[[], bool]] = set()
        self._checking = threading.Lock()  # so that no check runs after its block has ended
        self._stopped = threading.Event()
        threading.Thread(target=self._run, args=(on_tick, abort), name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def watching(self, is_hopeless: Callable[[], bool]) -> Iterator[None]:
        with self._checking:
            self._checks.add(is_hopeless)
        try:
            yield
        finally:
            with self._checking:
                self._checks.remove(is_hopeless)

    def deadline(self, limit_s: float) -> AbstractContextManager[None]:
        """Limit how long a block may take."""
        timer = SilenceTimer(limit_s + self._tick_s, self._tick_s)  # the first tick may come at once

        def has_expired() -> bool:
            timer.tick()
            return timer.has_expired

        return self.watching(has_expired)

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, on_tick: Callable[[], None], abort: Callable[[], None]) -> None:
        while not self._stopped.wait(self._tick_s):
            on_tick()
            with self._checking:
                must_abort = any(is_hopeless() for is_hopeless in self._checks)
            if must_abort:
                abort()
