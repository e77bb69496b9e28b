"""The whole state of a cluster. What is saved of it lasts only as long as the cluster, and is no stored format."""

from dataclasses import dataclass, field
from typing import Literal, Self

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.processes.interfaces import NodeRequest, Process
from moesaic.cluster.controller.processes.updates import Updates
from moesaic.cluster.controller.processes.waits import Changes
from moesaic.cluster.controller.state.deployment import Deployment, Group, Record, Worker
from moesaic.cluster.layout.free_capacity import FreeCapacity
from moesaic.cluster.layout.initial import Layout
from moesaic.cluster.layout.node_assignment import Node
from moesaic.cluster.policies.groups import router_share
from moesaic.protos.admin_pb2 import Decision, RouterStatus
from moesaic.protos.contracts.router_report import RouterReport
from moesaic.protos.process.network import Address


@dataclass(eq=False)
class ServingRouter:
    """What the controller has observed of a router that serves. None of it is saved."""

    process: Process
    status: RouterStatus
    report: RouterReport | None = None  # None before the first one, and while the router is silent
    report_current_at_s: float = float("-inf")  # when it was asked for, if the router had its latest workers by then
    counted: RouterReport | None = None  # the report that the autoscaler last counted
    answers: dict[int, str] = field(default_factory=dict)  # to its open orders: a refusal, or "" for none
    saved_answers: dict[int, str] = field(default_factory=dict)  # to those whose effects a successor would find
    updates: Updates = field(default_factory=Updates)


@dataclass(eq=False)
class RouterSlot(Record):
    """A place for one router. A replacement listens on the same ports."""

    name: str
    node: Node
    grpc_address: Address
    http_address: Address
    starts: int = 0
    last_loss: str = ""  # why it has no router

    router: ServingRouter | None = field(init=False, default=None)
    has_ports: bool = field(init=False, default=False)
    is_inherited: bool = field(init=False, default=False)  # an earlier controller's router may still run in it
    is_silent: bool = field(init=False, default=False)  # that router does not answer

    @property
    def process_name(self) -> str:
        return f"{self.name}#{self.starts}"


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
    offered: int = field(init=False, default=0)  # the requests at all routers that the autoscaler has counted
    finished: int = field(init=False, default=0)
    offered_qps: float = field(init=False, default=0.0)
    target_qps: float = field(init=False, default=0.0)

    @classmethod
    def first(cls, config: Config, layout: Layout, nodes: list[Node]) -> Self:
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
        return cls(config, Deployment.first(config, layout), slots, nodes, "on" if config.autoscale.enabled else "off")

    @property
    def routers(self) -> list[ServingRouter]:
        return [slot.router for slot in self.router_slots if slot.router]

    @property
    def inherited(self) -> list[Worker | RouterSlot]:
        """The workers and routers of an earlier controller that this one has neither heard from nor given up."""
        records: list[Worker | RouterSlot] = [*self.deployment.active_workers, *self.router_slots]
        return [record for record in records if record.is_inherited]

    @property
    def is_taking_over(self) -> bool:
        """Whether a new controller still waits for first answers. Until then it knows too little to change anything."""
        return not all(record.is_silent for record in self.inherited)

    def router_shares(self) -> dict[ServingRouter, list[Group]]:
        """Return the groups that each router should send requests to."""
        groups = self.deployment.serving_groups
        sizes = len(self.router_slots), len(groups), self.deployment.attention.wanted
        return {
            slot.router: [groups[index] for index in router_share(number, *sizes)]
            for number, slot in enumerate(self.router_slots)
            if slot.router
        }

    def free_capacity(self) -> FreeCapacity:
        deployment = self.deployment
        workers = [worker.layout for worker in deployment.active_workers]
        groups = max(deployment.group_count.wanted, deployment.group_count.max, len(deployment.groups))
        return FreeCapacity(self.config, deployment.layout, self.nodes, workers, deployment.experts.wanted, groups)
