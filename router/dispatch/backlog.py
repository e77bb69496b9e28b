"""Replies that clients have not read yet, under a limit for each request and one for the whole router."""

from collections import deque
from collections.abc import Callable

from moesaic.protos.errors import OverloadedError
from moesaic.protos.inference_pb2 import GenerateReply

MAX_BACKLOG_BYTES = 16 << 20
MAX_TOTAL_BYTES = 64 << 20
_REPLY_OVERHEAD_BYTES = 64  # of a bytes object and its place in a queue


class Backlogs:
    """All of a router's backlogs, and their total size."""

    def __init__(self) -> None:
        self.open: set[Backlog] = set()
        self.size_bytes = 0


class Backlog:
    """One request's unread replies. They are kept serialized, since messages take several times the memory."""

    def __init__(self, backlogs: Backlogs, on_overflow: Callable[[OverloadedError], None]) -> None:
        """`on_overflow` is called when its replies have been thrown away."""
        self.size_bytes = 0
        self.burst_bytes = 0  # that may come faster than any client can read, and do not count as falling behind
        self._backlogs = backlogs
        self._on_overflow = on_overflow
        self._replies: deque[bytes] = deque()
        backlogs.open.add(self)

    def __len__(self) -> int:
        return len(self._replies)

    def put(self, reply: GenerateReply) -> None:
        """Add a reply. If the router then holds too much, the request that is furthest behind is cut off."""
        self._replies.append(reply.SerializeToString())
        self._add_size(len(self._replies[-1]) + _REPLY_OVERHEAD_BYTES)
        if self.size_bytes > MAX_BACKLOG_BYTES + self.burst_bytes:
            self._cut_off(f"the client fell more than {MAX_BACKLOG_BYTES >> 20} MiB behind its stream")
        while self._backlogs.size_bytes > MAX_TOTAL_BYTES:
            largest = max(self._backlogs.open, key=lambda backlog: backlog.size_bytes)
            largest._cut_off(f"clients left {MAX_TOTAL_BYTES >> 20} MiB of replies unread, and this one left the most")

    def take(self) -> GenerateReply:
        data = self._replies.popleft()
        self._add_size(-len(data) - _REPLY_OVERHEAD_BYTES)
        return GenerateReply.FromString(data)

    def close(self) -> None:
        self._replies.clear()
        self._add_size(-self.size_bytes)
        self._backlogs.open.discard(self)
        self._on_overflow = lambda error: None  # it refers back, and only a collection would free the cycle

    def _add_size(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self._backlogs.size_bytes += size_bytes

    def _cut_off(self, reason: str) -> None:
        self._on_overflow(OverloadedError(reason, limit="slow_reader"))
        self.close()
