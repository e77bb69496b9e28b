"""`Admin`'s orders on their way to the controller, which fetches them."""

import asyncio
import contextlib
import itertools

from moesaic.protos.admin_pb2 import StopRequest
from moesaic.protos.contracts.router_report import AdminRequest
from moesaic.protos.errors import InvalidRequestError, UnavailableError

_ANSWER_TIMEOUT_S = 20  # enough for a dead controller's successor to start


class AdminQueue:
    """An order stays until it is answered, so one that a dying controller took goes to the next."""

    def __init__(self) -> None:
        self.open: dict[int, AdminRequest] = {}
        self._answers: dict[int, asyncio.Future[str]] = {}
        self._numbers = itertools.count()
        self._arrived = asyncio.Event()

    async def give(self, order: AdminRequest) -> None:
        number = next(self._numbers)
        self.open[number], self._answers[number] = order, asyncio.get_running_loop().create_future()
        self._arrived.set()
        try:
            refusal = await asyncio.wait_for(self._answers[number], _ANSWER_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError(f"the controller did not answer within {_ANSWER_TIMEOUT_S} s") from None
        finally:
            self.open.pop(number, None)
            del self._answers[number]
        if refusal:
            raise InvalidRequestError(refusal)

    async def await_any(self, timeout_s: float) -> None:
        if not self.open:
            self._arrived.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), timeout_s)

    def confirm_stops(self) -> None:
        """The controller has begun to drain, and may be gone before it answers."""
        for number, order in list(self.open.items()):
            if isinstance(order, StopRequest):
                self.answer(number, "")

    def answer(self, number: int, refusal: str) -> None:
        if self.open.pop(number, None) is not None and not self._answers[number].done():
            self._answers[number].set_result(refusal)
