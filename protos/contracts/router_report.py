"""What a router tells the controller."""

import enum
from dataclasses import dataclass
from typing import TypeAlias

from moesaic.protos.admin_pb2 import (
    AutoscaleRequest,
    DeployRequest,
    ReloadRequest,
    ScaleRequest,
    StopRequest,
    UndeployRequest,
)
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Load

AdminRequest: TypeAlias = (
    ScaleRequest | AutoscaleRequest | DeployRequest | UndeployRequest | ReloadRequest | StopRequest
)


@dataclass(frozen=True)
class RouterInfo:
    """Where a router listens, and what it can serve."""

    grpc_address: Address
    http_address: Address
    deployments: frozenset[str]  # the ids of those whose tokenizers it has loaded
    lender: str = ""  # of its HTTP socket


class PortState(enum.Enum):
    """How far a router is with its ports. One that replaces no living router begins at OPEN."""

    WAITING = enum.auto()  # the router that it replaces has them
    OPENING = enum.auto()  # it accepts HTTP connections, and waits for the gRPC port to be free
    OPEN = enum.auto()
    LEAVING = enum.auto()  # it only serves the connections that it has
    CLOSED = enum.auto()


@dataclass(frozen=True)
class DeploymentReport:
    """What a router sees of one deployment's traffic."""

    offered: int  # valid requests since the router has had it, refused ones included
    finished: int
    open_requests: int
    load: Load  # of the workers, from all routers


@dataclass(frozen=True)
class RouterReport:
    """A router's open orders, its load, and what it sees of the attention workers."""

    orders: dict[int, AdminRequest]  # from `Admin`, by number, until they are answered
    deployments: dict[str, DeploymentReport]  # by id
    in_service: frozenset[str]  # the workers that it gives new jobs to
    open_jobs: dict[str, int]  # this router's, on each worker that it reaches
    troubles: dict[str, str]  # why it cannot use a worker
    ports: PortState = PortState.OPEN

    def uses(self, worker_id: str) -> bool:
        return worker_id in self.in_service or bool(self.open_jobs.get(worker_id))

    def has_news(self, known: "RouterReport | None") -> bool:
        """Whether it has a new order, or other ports or workers than in `known`. Changed counts are no news."""
        if not known:
            return bool(self.orders)
        if self.ports is not known.ports:
            return True
        return bool(self.orders.keys() - known.orders.keys()) or self._workers() != known._workers()

    def _workers(self) -> object:
        return self.in_service, self.open_jobs.keys(), self.troubles.keys()
