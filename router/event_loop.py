"""The router's event loop."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import uvloop

_MOST_WAKE_UPS = 1 << 16


class RouterLoop(uvloop.Loop):
    """uvloop's event loop, changed so that gRPC's events keep arriving while the loop is busy.

    gRPC's polling thread writes a byte to a socket for each event. Its reader handles all events in each turn of the
    loop, but takes only one byte. So under load the socket fills, and the thread blocks for about 200 turns. If those
    turns are long, no worker is heard for seconds. This loop takes the surplus bytes.
    """

    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        name = getattr(getattr(callback, "func", callback), "__qualname__", "")
        if isinstance(fd, socket.socket) and name.startswith("PollerCompletionQueue."):
            super().add_reader(fd, _take_all_wake_ups, fd, callback, *args)
        else:
            super().add_reader(fd, callback, *args)


def _take_all_wake_ups(wake_ups: socket.socket, handle_events: Callable[..., Any], *args: Any) -> None:
    with contextlib.suppress(BlockingIOError):  # another loop of this process was quicker
        if (count := len(wake_ups.recv(_MOST_WAKE_UPS, socket.MSG_PEEK))) > 1:
            wake_ups.recv(count - 1)  # `handle_events` reads the last
        handle_events(*args)
