"""The last hour, as the status page shows it."""

import secrets
from collections import deque

from pydantic_core import to_json

INTERVAL_S = 5
MAX_POINTS = 3600 // INTERVAL_S
MAX_BYTES = 8 << 20


class History:
    """The latest points. They are kept encoded, which is compact and gives the garbage collector nothing to visit."""

    def __init__(self) -> None:
        self._id = secrets.token_hex(8)  # tells a page that another router now answers
        self._points: deque[bytes] = deque()
        self._added = 0
        self._size_bytes = 0

    def add(self, point: dict[str, object]) -> None:
        self._points.append(to_json({"number": self._added, **point}))
        self._added += 1
        self._size_bytes += len(self._points[-1])
        while len(self._points) > MAX_POINTS or self._size_bytes > MAX_BYTES:
            self._size_bytes -= len(self._points.popleft())

    def json_after(self, cursor: str) -> bytes:
        """The points since the reply that had this cursor, or all of them if it is not one of this history's."""
        history_id, _, seen = cursor.partition("-")
        continues = history_id == self._id and seen.isdecimal() and len(seen) < 16 and int(seen) <= self._added
        dropped = self._added - len(self._points)
        first = max(int(seen) - dropped, 0) if continues else 0
        points = b",".join(list(self._points)[first:])
        next_cursor = to_json(f"{self._id}-{self._added}")
        return b'{"cursor":%b,"continues":%b,"points":[%b]}' % (next_cursor, to_json(continues), points)
