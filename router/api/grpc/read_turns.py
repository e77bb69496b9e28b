"""Limiting how many gRPC messages are read at once, since the size of each is unknown until it is whole."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from moesaic.protos.errors import OverloadedError

MAX_READING = 8
MAX_WAITING = 2048

_GRACE_S = 2.0  # a reader is not refused for others until it has had its turn this long


class ReadTurns:
    """A semaphore for reading messages, which stalled clients cannot hold for long.

    While other calls wait, a reader that has used up its grace period is refused. The newest call goes first, so many
    stalled calls delay it by one grace period, and not by one for each of them.
    """

    def __init__(self) -> None:
        self._free = MAX_READING
        self._reading: dict[asyncio.Timeout, float] = {}  # with the end of its grace, the oldest first
        self._waiting: dict[asyncio.Future[None], None] = {}

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        await self._wait()
        try:
            async with asyncio.timeout(None) as limit:
                self._reading[limit] = asyncio.get_running_loop().time() + _GRACE_S
                try:
                    self._update_deadlines()
                    yield
                finally:
                    del self._reading[limit]
        except TimeoutError:
            raise OverloadedError("the request's message came too slowly while others waited: try again") from None
        finally:
            self._release_turn()

    async def _wait(self) -> None:
        if self._free:
            self._free -= 1
            return
        if len(self._waiting) >= MAX_WAITING:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            if not oldest.done():
                oldest.set_exception(OverloadedError("too many request messages wait to be read: try again later"))
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = None
        self._update_deadlines()
        try:
            await turn
        except asyncio.CancelledError:
            self._waiting.pop(turn, None)
            if not turn.cancelled() and not turn.exception():
                self._release_turn()
            self._update_deadlines()
            raise

    def _release_turn(self) -> None:
        self._free += 1
        while self._free and self._waiting:
            turn, _ = self._waiting.popitem()
            if not turn.done():
                self._free -= 1
                turn.set_result(None)
        self._update_deadlines()

    def _update_deadlines(self) -> None:
        """For each call that waits, give one reader a deadline, starting with the oldest reader."""
        for rank, (limit, grace_ends_s) in enumerate(self._reading.items()):
            deadline_s = grace_ends_s if rank < len(self._waiting) else None
            if limit.when() != deadline_s and not limit.expired():
                limit.reschedule(deadline_s)
