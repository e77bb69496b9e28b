"""Spreads a burst of requests over many turns of the event loop, so that open streams keep moving."""

import asyncio
from collections import deque
from collections.abc import Callable

_STARTS_PER_TURN = 8  # each leads to about a millisecond of work


class Pacer:
    """Lets only a few new requests start in each turn of the event loop, and queues the rest."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[], None]] = deque()
        self._started = 0  # in this turn

    def try_start(self) -> bool:
        """Whether this turn has room for one more request, which is then counted."""
        if self._waiting or self._started >= _STARTS_PER_TURN:
            return False
        if not self._started:
            self._loop.call_soon(self._next_turn)
        self._started += 1
        return True

    def start_later(self, start: Callable[[], None]) -> None:
        """Queue a request that `try_start` has just refused. Such requests start in order."""
        self._waiting.append(start)

    def _next_turn(self) -> None:
        self._started = min(len(self._waiting), _STARTS_PER_TURN)
        for _ in range(self._started):
            self._loop.call_soon(self._waiting.popleft())
        if self._started:
            self._loop.call_soon(self._next_turn)
