"""The expert worker's end of a link for rows."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.exchange.protocol.wire import Header, Kind, LinkError, Wire

_MOST_OPEN_CALLS = 8  # whose rows are being read at once


class RowSource(Protocol):
    """What answers the calls. Each link's thread uses it."""

    def most_rows(self, table: int, tokens: int) -> int:
        """The most rows that one call for so many tokens may ask for, or 0 if the table does not exist."""

    def start(self, table: int, rows: NDArray[np.int32]) -> Callable[[], Tensor]:
        """Begin to fetch the rows, and return the function that waits for them."""


def answer_row_calls(wire: Wire, source: RowSource, max_rows: int, timeout_s: float) -> None:
    """Answer a link's calls in order, until it ends with an error."""
    ended = threading.Event()
    threading.Thread(target=_send_heartbeats, args=(wire, timeout_s, ended), name="heartbeats", daemon=True).start()
    arriving: deque[Callable[[], Tensor]] = deque()
    try:
        while True:
            while not arriving or (len(arriving) < _MOST_OPEN_CALLS and wire.can_receive()):
                arriving.append(_start_call(wire, source, max_rows))
            _reply(wire, arriving.popleft()())
    finally:
        ended.set()


def _start_call(wire: Wire, source: RowSource, max_rows: int) -> Callable[[], Tensor]:
    header = wire.receive()
    if header.kind != Kind.CALL or not 0 < header.rows <= source.most_rows(header.layer, max_rows):
        raise LinkError("the peer does not speak the link protocol")
    rows = np.empty(header.rows, np.int32)
    wire.receive_payload(rows.view(np.uint8).data)
    return source.start(header.layer, rows)


def _reply(wire: Wire, values: Tensor) -> None:
    wire.send(Header(Kind.DONE, size=values.nbytes), values.cpu().view(-1).view(torch.uint8).numpy().data)


def _send_heartbeats(wire: Wire, timeout_s: float, ended: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while not ended.wait(heartbeat_interval_s(timeout_s)):
            wire.send(Header(Kind.ALIVE))
