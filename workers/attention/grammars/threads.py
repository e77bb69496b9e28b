"""Threads on which llguidance works."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

_STACK_BYTES = 64 << 20  # llguidance recurses. Routers have tried each grammar on a far smaller stack.
_stack_size_lock = threading.Lock()  # the size is the process's, and is read as a thread starts


class FairPool:
    """A small thread pool whose owners take turns. Each uses at most one thread, however much work it brings."""

    def __init__(self, name: str, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()

    def submit(self, owner: Hashable, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        with self._lock:
            if owner not in self._queues:
                self._queues[owner] = deque()
                self._schedule(owner)
            self._queues[owner].append(work)

    def _schedule(self, owner: Hashable) -> None:
        with _stack_size_lock:
            usual_bytes = threading.stack_size(_STACK_BYTES)
            try:
                self._executor.submit(self._take_turn, owner)
            finally:
                threading.stack_size(usual_bytes)

    def _take_turn(self, owner: Hashable) -> None:
        with self._lock:
            work = self._queues[owner].popleft()
        work()
        with self._lock:
            if self._queues[owner]:
                self._schedule(owner)
            else:
                del self._queues[owner]


class GrammarThreads:
    """Separate threads for compiling, for usual masks and for slow masks, so that none waits behind another."""

    def __init__(self) -> None:
        self.compiling = FairPool("compile", 2)
        self.usual_masks = FairPool("masks", 4)
        self.slow_masks = FairPool("slow masks", 1)
