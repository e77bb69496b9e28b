"""The queue of `Admin` requests, called orders, that the controller fetches from a router."""

import asyncio
import itertools

from moesaic.protos.admin_pb2 import StopRequest
from moesaic.protos.contracts.router_report import AdminRequest
from moesaic.protos.errors import InvalidRequestError, UnavailableError
from moesaic.router.messages.validation import check_count

_ANSWER_TIMEOUT_S = 20  # enough for a dead controller's successor to start
_MAX_ORDER_BYTES = 64 << 10


class AdminQueue:
    """The orders that the controller has not answered. One that a dying controller took stays for its successor."""

    def __init__(self) -> None:
        self.open: dict[int, AdminRequest] = {}
        self.arrived = asyncio.Event()  # the poll that waits for it clears it
        self._answers: dict[int, asyncio.Future[str]] = {}
        self._numbers = itertools.count()

    async def give(self, order: AdminRequest) -> None:
        """Return once the controller has accepted the order."""
        check_count("the order", order.ByteSize(), "bytes", _MAX_ORDER_BYTES)
        number = next(self._numbers)
        self.open[number] = order
        self._answers[number] = asyncio.get_running_loop().create_future()
        self.arrived.set()
        try:
            refusal = await asyncio.wait_for(self._answers[number], _ANSWER_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError(f"the controller did not answer within {_ANSWER_TIMEOUT_S} s") from None
        finally:
            self.open.pop(number, None)
            del self._answers[number]
        if refusal:
            raise InvalidRequestError(refusal)

    def confirm_stops(self) -> None:
        """Accept the orders to stop. The controller has begun to drain, and may be gone before it answers them."""
        for number, order in list(self.open.items()):
            if isinstance(order, StopRequest):
                self.answer(number, "")

    def answer(self, number: int, refusal: str) -> None:
        """An empty refusal accepts the order. Only the first answer counts."""
        if self.open.pop(number, None) is not None and not self._answers[number].done():
            self._answers[number].set_result(refusal)
