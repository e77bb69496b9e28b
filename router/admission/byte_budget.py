"""A bound on the memory that all clients' requests, or all their replies, hold together."""

import time
import traceback
from collections.abc import Callable

from moesaic.protos.errors import OverloadedError

MAX_HELD_REQUEST_BYTES = 128 << 20  # on each port, from a request's first byte until it is parsed
MAX_HELD_REPLY_BYTES = 256 << 20  # on each port, of whole replies that are being sent

_SMALL_BYTES = 64 << 10
_LARGE_SHARE = 0.75  # of a budget. The rest is kept for small holds, so that large ones cannot shut them out.
_GRACE_S = 2.0  # a client is not dropped for others until it has held its bytes this long


class ByteBudget:
    """A limit on the bytes that many clients hold together.

    When it is used up, the clients that the router has waited for the longest are dropped. If none can be dropped, the
    newcomer is refused. The last holder may exceed the limit, so no single request is too large for it.
    """

    def __init__(self, limit_bytes: int, contents: str) -> None:
        self._limit_bytes = limit_bytes
        self._contents = contents
        self._held: dict[object, int] = {}
        self._total_bytes = 0
        self._droppable: dict[object, tuple[float, Callable[[], None]]] = {}  # the oldest first

    def hold(self, holder: object, size_bytes: int, drop: Callable[[], None] | None = None) -> None:
        """Set how much `holder` holds, or raise OverloadedError.

        While the holder waits for its client, it passes `drop`, a function that disconnects that client.
        """
        own_bytes = self._held.get(holder, 0)
        limit_bytes = self._limit_bytes * (1 if size_bytes <= _SMALL_BYTES else _LARGE_SHARE)
        while size_bytes > own_bytes and self._total_bytes - own_bytes >= limit_bytes:
            self._drop_oldest(holder)
        self._held[holder] = size_bytes
        self._total_bytes += size_bytes - own_bytes
        if drop:
            self._droppable.setdefault(holder, (time.monotonic(), drop))
        else:
            self._droppable.pop(holder, None)

    def release(self, holder: object) -> None:
        self._total_bytes -= self._held.pop(holder, 0)
        self._droppable.pop(holder, None)

    def _drop_oldest(self, newcomer: object) -> None:
        oldest = next((holder for holder in self._droppable if holder is not newcomer), None)
        if oldest is None or time.monotonic() - self._droppable[oldest][0] < _GRACE_S:
            raise OverloadedError(f"the router has no room for more {self._contents}: try again later")
        _, drop = self._droppable[oldest]
        self.release(oldest)
        drop()


def free_locals(error: BaseException | None) -> None:
    """Free what a failed call's traceback holds, which includes its request.

    Errors end up in reference cycles. The garbage collector counts objects, not bytes, and may run gigabytes later.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
