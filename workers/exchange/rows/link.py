"""The attention worker's end of a link for rows."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.workers.exchange.protocol.link import Link
from moesaic.workers.exchange.protocol.wire import Header, Kind, LinkError, Wire


@dataclass
class RowRequest:
    """A call whose reply goes into `target`."""

    target: memoryview
    is_answered: bool = False


class RowLink(Link):
    """A link for rows. Its watcher thread takes the replies as they come, so they travel while the pass computes."""

    description = "rows of memory tables, over TCP"

    def __init__(self, peer_id: str, wire: Wire, timeout_s: float) -> None:
        self._open: deque[RowRequest] = deque()
        wire.limit_receives(timeout_s)  # for a peer that freezes in the middle of a message
        super().__init__(peer_id, wire, timeout_s)

    def ask(self, table: int, rows: bytes, values: Tensor) -> RowRequest:
        """Ask for rows, which will arrive in `values` on the host. Only one thread may ask.

        A failure shows in `await_reply`.
        """
        request = RowRequest(values.view(-1).view(torch.uint8).numpy().data)
        self._open.append(request)
        try:
            self._wire.send(Header(Kind.CALL, layer=table, rows=len(values)), rows)
        except OSError as error:
            self._lose(error)
        return request

    def await_reply(self, request: RowRequest) -> bool:
        """Returns False if the link was lost first."""
        with self._changed:
            self._changed.wait_for(lambda: request.is_answered or self.failure)
        return request.is_answered

    def _listen(self, timeout_s: float) -> bool:
        if not self._wire.can_receive(timeout_s):
            return True
        try:
            self._take_message()
        except BlockingIOError:
            raise LinkError("it fell silent in the middle of a message") from None
        return False

    def _take_message(self) -> None:
        header = self._receive()
        if header.kind == Kind.ALIVE:
            return
        if header.kind != Kind.DONE or not self._open or header.size != len(self._open[0].target):
            raise LinkError("the peer does not speak the link protocol")
        request = self._open.popleft()
        self._wire.receive_payload(request.target)
        with self._changed:
            request.is_answered = True
            self._changed.notify_all()

    def _shut_down(self, failure: str) -> None:
        self._wire.close()
