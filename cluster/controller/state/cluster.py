"""The whole state of a cluster. What is saved of it lasts only as long as the cluster, and is no stored format."""

import enum
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from moesaic.cluster.config.deployments import listed_deployments
from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.processes.interfaces import NodeRequest, Process
from moesaic.cluster.controller.processes.updates import Updates
from moesaic.cluster.controller.processes.waits import Changes, now_s
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Group, Record, Worker
from moesaic.cluster.controller.state.rollout import Phase, Rollout
from moesaic.cluster.layout.config_to_settings import router_settings
from moesaic.cluster.layout.free_capacity import CrampedCapacity, FreeCapacity
from moesaic.cluster.layout.initial import Layout
from moesaic.cluster.layout.node_assignment import Node, Resources
from moesaic.cluster.policies.groups import router_share
from moesaic.cluster.policies.worker_states import State
from moesaic.protos.admin_pb2 import Loss, RouterStatus
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.router_report import RouterReport
from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.process.network import Address

_REST_PER_100_WORKERS_S = 0.02
_KEPT_LOSSES = 50


@dataclass(eq=False)
class ServingRouter:
    """What the controller has observed of a router that serves. None of it is saved."""

    process: Process
    status: RouterStatus
    deployments: set[str]  # the ids of those that it has been given
    report: RouterReport | None = None  # None before the first one, and while the router is silent
    report_current_at_s: float = float("-inf")  # when it was asked for, if the router had its latest workers by then
    answers: dict[int, str] = field(default_factory=dict)  # to its open orders: a refusal, or "" for none
    saved_answers: dict[int, str] = field(default_factory=dict)  # to those whose effects a successor would find
    updates: Updates = field(default_factory=Updates)
    retry_at_s: dict[str, float] = field(default_factory=dict)  # for each deployment whose files it could not load


class SlotStage(enum.Enum):
    """While a router is being replaced, two slots have its name: the old one first, and then the new one."""

    JOINING = enum.auto()  # the old one still serves
    SERVING = enum.auto()
    LEAVING = enum.auto()  # the new one serves


@dataclass(eq=False)
class RouterSlot(Record):
    """A place for one router. A replacement listens on the same ports."""

    name: str
    node: Node
    grpc_address: Address
    http_address: Address
    starts: int = 0
    last_loss: str = ""  # why it has no router
    stage: SlotStage = SlotStage.SERVING
    serial: int = 0  # among the slots that have joined, which keeps the names of processes apart
    is_outdated: bool = False  # its router is to be replaced

    router: ServingRouter | None = field(init=False, default=None)
    has_ports: bool = field(init=False, default=False)
    is_inherited: bool = field(init=False, default=False)  # an earlier controller's router may still run in it
    is_silent: bool = field(init=False, default=False)  # that router does not answer
    settings_version: tuple[int, int] | None = field(init=False, default=None)  # None while no process has settings
    reload_problem: str = field(init=False, default="")  # the files that its router could not use at the last reload
    lender: str = field(init=False, default="")  # of its router's HTTP socket

    @property
    def process_name(self) -> str:
        return f"{self.name}#{self.serial}.{self.starts}" if self.serial else f"{self.name}#{self.starts}"


@dataclass(eq=False)
class ClusterState(Record):
    """A cluster's deployments, routers and nodes. It holds neither the API keys nor the cluster's secret."""

    config: Config
    router_settings: RouterSettings  # without secrets. Its deployment is only the first that the cluster had.
    deployments: dict[int, Deployment]  # by number, oldest first
    router_slots: list[RouterSlot]
    nodes: list[Node]  # saved, since a node's free memory can only be measured before it has workers
    next_number: int  # of a deployment
    rollouts: list[Rollout] = field(default_factory=list)  # the latest, of which only the last may be running
    losses: list[Loss] = field(default_factory=list)  # the latest
    others_request: NodeRequest | None = None  # another job's request for nodes, while ours is in its place
    epoch: int = 1  # the number of the controller
    has_started: bool = False  # until then, any loss ends the cluster with its error
    is_stopping: bool = False
    has_admin_key: bool = False
    routers_joined: int = 0
    replacement_failure: str = ""  # why outdated routers are left as they are, until the next reload

    changes: Changes = field(init=False, default_factory=Changes)

    @classmethod
    def first(cls, config: Config, layouts: Sequence[Layout], nodes: list[Node]) -> Self:
        """The state of a new cluster.

        The first router is on this node, where the user expects it. With a wildcard for a host, the others spread over
        the nodes. Those that share a node take the following ports.
        """
        router = config.router
        usable = nodes if router.host in ("0.0.0.0", "::") else nodes[:1]
        slots = []
        for index in range(router.replicas):
            offset, node = divmod(index, len(usable))
            grpc, http = (Address(router.host, port and port + offset) for port in (router.grpc_port, router.http_port))
            slots.append(RouterSlot(f"router-{index}" if index else "router", usable[node], grpc, http))
        deployments = {}
        ranks: dict[str, int] = {}
        for number, ((own, share), layout) in enumerate(zip(listed_deployments(config), layouts, strict=True), 1):
            deployment = Deployment.first(own, layout, ranks.setdefault(layout.deployment.name, number))
            deployment.enter(Stage.SERVING)
            deployment.share = share
            deployment.has_served = True
            deployments[number] = deployment
        without_secrets = replace(router_settings(config, layouts[0].deployment, secret=""), tenants=(), fallback=None)
        return cls(config, without_secrets, deployments, slots, nodes, len(deployments) + 1)

    @property
    def by_traffic(self) -> list[Deployment]:
        """The deployments that are not stopping: names that serve first, oldest first, and in each by falling share."""
        staying = [own for own in self.deployments.values() if own.stage is not Stage.STOPPING]
        served = {own.name for own in staying if own.share}
        return sorted(staying, key=lambda own: (own.name not in served, own.rank, -own.share, -own.number))

    @property
    def default_deployment(self) -> Deployment:
        return self.by_traffic[0]

    @property
    def rollout(self) -> Rollout | None:
        """The rollout that is running, if any."""
        return self.rollouts[-1] if self.rollouts and self.rollouts[-1].is_running else None

    @property
    def workers(self) -> list[Worker]:
        """All workers, including those that are stopping."""
        return [worker for own in self.deployments.values() for pool in own.pools for worker in pool.workers]

    @property
    def active_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.is_stopping]

    @property
    def rest_s(self) -> float:
        """The least time between two passes over all workers, which keeps their share of the controller's time level.

        It is 0 below a hundred workers, and 0.2 s for a thousand.
        """
        sizes = [own.sizes for own in self.deployments.values()]
        workers = sum(own["groups"] * (own["attention"] + own["experts"]) for own in sizes)
        return workers // 100 * _REST_PER_100_WORKERS_S

    @property
    def routers(self) -> list[ServingRouter]:
        return [slot.router for slot in self.router_slots if slot.router]

    @property
    def inherited(self) -> list[Worker | RouterSlot]:
        """The workers and routers of an earlier controller that this one has neither heard from nor given up."""
        records: list[Worker | RouterSlot] = [*self.active_workers, *self.router_slots]
        return [record for record in records if record.is_inherited]

    @property
    def is_taking_over(self) -> bool:
        """Whether a new controller still waits for first answers. Until then it knows too little to change anything."""
        return not all(record.is_silent for record in self.inherited)

    def is_sized_by_rollout(self, deployment: Deployment) -> bool:
        """Whether a rollout sets its sizes, so that nothing else may."""
        rollout = self.rollout
        return bool(rollout and rollout.phase is Phase.TAKING_OVER and deployment.number in rollout.full_sizes)

    def is_reached(self, deployment: Deployment) -> bool:
        """Whether its pools have their sizes, and every router that serves has connected to its attention workers."""
        if not all(pool.is_complete for group in deployment.serving_groups for pool in group.pools):
            return False
        for router, share in self.router_shares(deployment).items():
            attention = {worker.id for group in share for worker in group.callers_in(State.READY)}
            if not (router.report and attention <= router.report.open_jobs.keys() & router.report.in_service):
                return False
        return True

    def overdue_s(self, worker: Worker) -> float:
        """How long a draining worker is past `drain_timeout_s`. Routers then move its streams, and their blocks."""
        since_s = worker.draining_since_s
        return -1.0 if since_s is None else now_s() - since_s - self.config.drain_timeout_s

    def twin_of(self, slot: RouterSlot) -> RouterSlot | None:
        """The slot that replaces this one, or that it replaces."""
        return next((own for own in self.router_slots if own.name == slot.name and own is not slot), None)

    def note_loss(self, process: str, reason: str) -> None:
        self.losses = [*self.losses, Loss(time_s=time.time(), process=process, reason=reason)][-_KEPT_LOSSES:]

    def router_shares(self, deployment: Deployment) -> dict[ServingRouter, list[Group]]:
        """Return the groups that each router should send a deployment's requests to."""
        groups = deployment.serving_groups
        numbers = {name: index for index, name in enumerate(dict.fromkeys(own.name for own in self.router_slots))}
        sizes = len(numbers), len(groups), deployment.attention.wanted
        return {
            slot.router: [groups[index] for index in router_share(numbers[slot.name], *sizes)] if groups else []
            for slot in self.router_slots
            if slot.router
        }

    def room_taken(self, leaving_out: Collection[Deployment] = ()) -> list[tuple[Resources, Node]]:
        others = [own for own in self.deployments.values() if own not in leaving_out]
        return [taken for own in others for taken in self._capacity(own, []).taken]

    def free_capacity(self, deployment: Deployment) -> FreeCapacity:
        return self._capacity(deployment, self.room_taken(leaving_out=[deployment]))

    def _capacity(self, own: Deployment, others: list[tuple[Resources, Node]]) -> FreeCapacity:
        workers = [worker.layout for worker in own.active_workers]
        groups = max(own.group_count.wanted, own.group_count.max, len(own.groups))
        sizes = own.sizes
        if (rollout := self.rollout) and own.is_cramped and own.number in rollout.full_sizes:
            sizes = rollout.full_sizes[own.number]  # so that its first workers leave room for more
        wanted = {role: sizes.get(role.key, 0) * sizes["groups"] for role in Role}
        kind = CrampedCapacity if own.is_cramped else FreeCapacity
        return kind(own.config, own.layout, self.nodes, workers, sizes["experts"], groups, others, wanted)
