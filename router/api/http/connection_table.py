"""The open HTTP connections: what each waits for, since when, and which to drop."""

import asyncio
import enum
from collections import OrderedDict
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge

from moesaic.protos.errors import OverloadedError
from moesaic.router.admission.byte_budget import MAX_HELD_REPLY_BYTES, MAX_HELD_REQUEST_BYTES, ByteBudget

SEND_TIMEOUT_S = 30.0  # for a request's headers, and for each 64 KiB of its body
READ_TIMEOUT_S = 300.0  # for a client whose buffers are full to start reading again

_GRACE_S = 0.25  # a connection is not dropped for others until it has been in its phase this long
_ANSWERING_SHARE = 0.875  # of the connection limit. The rest stays free for /health, /metrics and refusals.


class Phase(enum.Enum):
    """What a connection is waiting for. When room is needed, connections are dropped in this order."""

    IDLE = enum.auto()
    HEADERS = enum.auto()  # also before the first byte, and during TLS's handshake
    BODY = enum.auto()
    UNREAD = enum.auto()  # the client's buffers are full
    ANSWERING = enum.auto()  # never dropped


class DropReason(enum.StrEnum):
    """Why a connection is dropped, as the metric's label."""

    HEADERS_TIMEOUT = enum.auto()
    BODY_TIMEOUT = enum.auto()
    READ_TIMEOUT = enum.auto()
    CONNECTION_LIMIT = enum.auto()
    MEMORY_LIMIT = enum.auto()
    MALFORMED = enum.auto()


class Droppable(Protocol):
    """A connection, as the table sees it."""

    def drop(self, reason: DropReason) -> None:
        """Close the connection, and remove it from the table at once."""


class ConnectionTable:
    """The open connections, each with its phase and the time at which that began.

    Its clock moves only in `advance`, so time in which the router was too busy does not count against a client.
    """

    def __init__(self, limit: int, keep_alive_s: float, registry: CollectorRegistry) -> None:
        self.bodies = ByteBudget(MAX_HELD_REQUEST_BYTES, "request bodies")
        self.replies = ByteBudget(MAX_HELD_REPLY_BYTES, "unread replies")
        self.limit = limit
        self.is_leaving = False  # then each connection ends with its next reply
        self._now_s = 0.0
        self._removed = asyncio.Event()
        self._phases: dict[Droppable, Phase] = {}
        self._since_s: dict[Phase, OrderedDict[Droppable, float]] = {phase: OrderedDict() for phase in Phase}
        self._timeouts = {
            # uvicorn closes an idle connection, but then waits for the client to take the end of its last reply.
            Phase.IDLE: (keep_alive_s + READ_TIMEOUT_S, DropReason.READ_TIMEOUT),
            Phase.HEADERS: (SEND_TIMEOUT_S, DropReason.HEADERS_TIMEOUT),
            Phase.BODY: (SEND_TIMEOUT_S, DropReason.BODY_TIMEOUT),
            Phase.UNREAD: (READ_TIMEOUT_S, DropReason.READ_TIMEOUT),
        }
        opened = Gauge("moesaic_http_connections", "Open HTTP connections.", registry=registry)
        opened.set_function(lambda: len(self._phases))
        self._dropped = Counter(
            "moesaic_http_connections_dropped", "HTTP connections that the router cut.", ["reason"], registry=registry
        )
        for reason in DropReason:
            self._dropped.labels(reason.value)

    @property
    def is_empty(self) -> bool:
        return not self._phases

    @property
    def is_crowded(self) -> bool:
        return len(self._phases) > self.limit * _ANSWERING_SHARE

    def phase(self, connection: Droppable) -> Phase | None:
        return self._phases.get(connection)

    def enter(self, connection: Droppable, phase: Phase) -> None:
        """Put a connection in a phase, and restart its timeout."""
        self.remove(connection)
        self._phases[connection] = phase
        self._since_s[phase][connection] = self._now_s

    def remove(self, connection: Droppable) -> None:
        if phase := self._phases.pop(connection, None):
            del self._since_s[phase][connection]
            self._removed.set()

    async def wait_until_empty(self) -> None:
        while self._phases:
            self._removed.clear()
            await self._removed.wait()

    def idle_for(self, least_s: float) -> set[Droppable]:
        return {own for own, since_s in self._since_s[Phase.IDLE].items() if self._now_s - since_s >= least_s}

    def count_drop(self, reason: DropReason) -> None:
        self._dropped.labels(reason.value).inc()

    def check_room_to_answer(self) -> None:
        if len(self._since_s[Phase.ANSWERING]) > self.limit * _ANSWERING_SHARE:
            raise OverloadedError(f"the router is near its limit of {self.limit:,} HTTP connections: try again later")

    def can_take_another(self) -> bool:
        return len(self._phases) < self.limit or self._least_useful() is not None

    def make_room(self) -> None:
        if len(self._phases) >= self.limit and (connection := self._least_useful()):
            connection.drop(DropReason.CONNECTION_LIMIT)

    def advance(self, elapsed_s: float) -> None:
        """Drop the connections whose time is up."""
        self._now_s += elapsed_s
        for phase, (timeout_s, reason) in self._timeouts.items():
            while connection := self._oldest(phase, timeout_s):
                connection.drop(reason)

    def _least_useful(self) -> Droppable | None:
        return next(filter(None, (self._oldest(phase, _GRACE_S) for phase in self._timeouts)), None)

    def _oldest(self, phase: Phase, least_age_s: float) -> Droppable | None:
        connection, since_s = next(iter(self._since_s[phase].items()), (None, 0.0))
        return connection if self._now_s - since_s >= least_age_s else None
