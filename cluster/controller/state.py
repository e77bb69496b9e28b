"""All that a controller's successor must know. Keys and the secret are left out.

It lasts as long as the cluster, and is no stored format.
"""

import pickle
from dataclasses import dataclass, field
from typing import Self

from ray.experimental import internal_kv

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.controller.keyring import without_secrets
from moesaic.cluster.layout.initial import Layout, WorkerLayout
from moesaic.cluster.layout.node_assignment import Node
from moesaic.cluster.policies.worker_states import State
from moesaic.cluster.runtime.actors import SupersededError
from moesaic.cluster.runtime.nodes import Bundle
from moesaic.protos.admin_pb2 import RouterStatus, Scaling
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.process.network import Address


@dataclass
class WorkerRecord:
    layout: WorkerLayout
    state: State = "starting"
    pid: int = 0
    address: Address | None = None

    @property
    def id(self) -> str:
        return self.layout.settings.id

    @property
    def role(self) -> Role:
        return self.layout.need.role


@dataclass
class RouterSlot:
    """A place for a router. Whichever fills it listens on the same ports."""

    name: str
    node: Node
    grpc_address: Address
    http_address: Address
    starts: int = 0
    status: RouterStatus | None = None  # once it serves
    last_loss: str = ""  # why it has no router


@dataclass
class ClusterState:
    config: Config
    layout: Layout  # as at the start
    nodes: list[Node]
    members: dict[str, WorkerRecord]
    posts: list[RouterSlot]
    scaling: Scaling
    placement: Placement
    placed: set[str]  # the expert workers that `placement` is for
    next_numbers: dict[str, int]  # by role: an id is never used again
    kernels: dict[str, str] = field(default_factory=dict)  # by role
    standing_request: list[Bundle] | None = None  # another job's, while ours for nodes is in its place
    epoch: int = 0
    has_started: bool = False
    is_stopping: bool = False

    @classmethod
    def first(cls, config: Config, layout: Layout, nodes: list[Node]) -> Self:
        layout = without_secrets(layout)
        scaling = Scaling(autoscaler="on" if config.autoscale.enabled else "off")
        for role, bounds in ((Role.ATTENTION, config.autoscale.attention), (Role.EXPERT, config.autoscale.experts)):
            pool = scaling.pools[role]
            pool.wanted = sum(worker.need.role == role for worker in layout.workers)
            pool.min, pool.max = or_auto(bounds.min, pool.wanted), bounds.max
        scaling.pools[Role.ATTENTION].standby = config.autoscale.attention.standby
        members = {worker.settings.id: WorkerRecord(worker) for worker in layout.workers}
        experts = {name for name, member in members.items() if member.role == Role.EXPERT}
        numbers = {role: pool.wanted for role, pool in scaling.pools.items()}
        return cls(config, layout, nodes, members, _posts(config, nodes), scaling, layout.placement, experts, numbers)

    def pool(self, role: str, *states: State) -> list[WorkerRecord]:
        """Oldest first. In any state, if none is given."""
        return [own for own in self.members.values() if own.role == role and (own.state in states or not states)]


def _posts(config: Config, nodes: list[Node]) -> list[RouterSlot]:
    """The first router is on this node, where the user expects it. A wildcard lets the others spread over the nodes.
    Those that share a node take the following ports.
    """
    router, posts = config.router, []
    usable = nodes if router.host in ("0.0.0.0", "::") else nodes[:1]
    for index in range(router.replicas):
        offset, node = divmod(index, len(usable))
        grpc, http = (Address(router.host, port and port + offset) for port in (router.grpc_port, router.http_port))
        posts.append(RouterSlot(f"router-{index}" if index else "router", usable[node], grpc, http))
    return posts


class StateStore:
    """Keeps a detached cluster's ledger in Ray's head. Without a namespace it keeps nothing."""

    def __init__(self, namespace: str | None) -> None:
        self._namespace = namespace
        self._saved = b""

    def load(self) -> ClusterState | None:
        saved = internal_kv._internal_kv_get("ledger", namespace=self._namespace) if self._namespace else None
        return pickle.loads(saved) if saved else None

    def save(self, ledger: ClusterState) -> None:
        if self._namespace and (saved := pickle.dumps(ledger)) != self._saved:
            if (last := self.load()) and last.epoch > ledger.epoch:
                raise SupersededError(f"controller {last.epoch} has taken over from {ledger.epoch}")
            internal_kv._internal_kv_put("ledger", saved, namespace=self._namespace)
            self._saved = saved

    def clear(self) -> None:
        if self._namespace:
            internal_kv._internal_kv_del("ledger", namespace=self._namespace)
