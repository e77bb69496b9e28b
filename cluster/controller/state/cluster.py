"""The whole state of a cluster. What is saved of it lasts only as long as the cluster, and is no stored format."""

from dataclasses import dataclass, field
from typing import Literal, Self

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.processes.runtime_interface import NodeRequest
from moesaic.cluster.controller.processes.waits import Changes
from moesaic.cluster.controller.state.deployment import Deployment
from moesaic.cluster.controller.state.records import Record, RouterSlot, ServingRouter, Worker
from moesaic.cluster.layout.free_capacity import FreeCapacity
from moesaic.cluster.layout.initial import Layout
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.admin_pb2 import Decision
from moesaic.protos.process.network import Address


@dataclass(eq=False)
class ClusterState(Record):
    """A cluster's deployment, routers and nodes. It holds neither the API keys nor the cluster's secret."""

    config: Config
    deployment: Deployment
    router_slots: list[RouterSlot]
    nodes: list[Node]  # saved, since a node's free memory can only be measured before it has workers
    autoscaler: Literal["off", "on", "paused"]
    decisions: list[Decision] = field(default_factory=list)  # the latest changes of size
    others_request: NodeRequest | None = None  # another job's request for nodes, while ours is in its place
    epoch: int = 1  # the number of the controller
    has_started: bool = False  # until then, any loss ends the cluster with its error
    is_stopping: bool = False

    changes: Changes = field(init=False, default_factory=Changes)
    offered_qps: float = field(init=False, default=0.0)
    target_qps: float = field(init=False, default=0.0)

    @classmethod
    def first(cls, config: Config, layout: Layout, nodes: list[Node]) -> Self:
        deployment = Deployment.first(config, layout)
        return cls(config, deployment, _router_slots(config, nodes), nodes, "on" if config.autoscale.enabled else "off")

    @property
    def routers(self) -> list[ServingRouter]:
        return [slot.router for slot in self.router_slots if slot.router]

    @property
    def inherited(self) -> list[Worker | RouterSlot]:
        """The workers and routers of an earlier controller that this one has neither heard from nor given up."""
        records: list[Worker | RouterSlot] = [*self.deployment.workers, *self.router_slots]
        return [record for record in records if record.is_inherited]

    @property
    def is_taking_over(self) -> bool:
        """Whether a new controller still waits for first answers. Until then it knows too little to change anything."""
        return not all(record.is_silent for record in self.inherited)

    def free_capacity(self) -> FreeCapacity:
        deployment = self.deployment
        workers = [worker.layout for worker in deployment.workers]
        return FreeCapacity(self.config, deployment.layout, self.nodes, workers, deployment.experts.wanted)


def _router_slots(config: Config, nodes: list[Node]) -> list[RouterSlot]:
    """The first router is on this node, where the user expects it.

    With a wildcard for a host, the others spread over the nodes. Those that share a node take the following ports.
    """
    router = config.router
    usable = nodes if router.host in ("0.0.0.0", "::") else nodes[:1]
    slots = []
    for index in range(router.replicas):
        offset, node = divmod(index, len(usable))
        grpc, http = (Address(router.host, port and port + offset) for port in (router.grpc_port, router.http_port))
        slots.append(RouterSlot(f"router-{index}" if index else "router", usable[node], grpc, http))
    return slots
