"""Choosing a node for each worker. The first workers and those that join later are assigned by the same rule."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from moesaic.cluster.machine.numa import NumaNode
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import ConfigError


@dataclass(frozen=True)
class Node:
    """A machine of the Ray cluster, and what it offers to workers."""

    id: str
    host: str
    cpus: int
    memory_bytes: int
    gpus: int = 0
    numa: tuple[NumaNode, ...] = ()  # none if it has only one, or is treated as if it had

    @property
    def numa_count(self) -> int:
        return len(self.numa) or 1


@dataclass(frozen=True)
class Resources:
    """What a worker takes from its node. GPU memory is left out, since only the worker can tell whether it fits."""

    role: Role
    device: str
    reserved_bytes: int = 0  # host memory for everything but its experts
    dram_bytes: int = 0  # host memory for its experts
    max_per_node: int | None = None  # the most workers of its pool that one node may have
    group: int = 0  # whose workers it should be near
    may_bind: bool = False  # whether it gets NUMA nodes of its own, on a node that has several
    numa: tuple[NumaNode, ...] = ()  # those that it has got

    @property
    def gpus(self) -> int:
        return 1 if self.device == "cuda" else 0

    @property
    def memory_bytes(self) -> int:
        return self.reserved_bytes + self.dram_bytes


Taken: TypeAlias = Collection[tuple[Resources, Node]]


class NodePacker:
    """A record of the workers on each node, which chooses the node for one more.

    With several `groups`, each keeps to nodes of its own as far as it can, so that a node's loss hits few groups.
    The `others` are the workers of other deployments, which only take up room.
    """

    def __init__(self, nodes: Sequence[Node], workers: Taken = (), groups: int = 1, others: Taken = ()) -> None:
        self.nodes = [node for node in nodes if node.cpus]  # a node without CPUs, such as a head, is not for workers
        self._groups = groups
        self._has_numa = any(node.numa for node in self.nodes)
        self._workers: defaultdict[str, list[Resources]] = defaultdict(list)  # by node, as are the next four
        self._everyone: defaultdict[str, list[Resources]] = defaultdict(list)  # with the others
        self._used_bytes = Counter[str]()
        self._used_gpus = Counter[str]()
        self._groups_on: defaultdict[str, set[int]] = defaultdict(set)
        for resources, node in workers:
            self.add(resources, node)
        for resources, node in others:
            self._take_room(resources, node)

    def add(self, resources: Resources, node: Node) -> None:
        self._workers[node.id].append(resources)
        self._take_room(resources, node)
        self._groups_on[node.id].add(resources.group)

    def choose_node(self, resources: Resources, avoided: Collection[str] = ()) -> Node | None:
        """Among the nodes with room, the best for its group, then by cores per worker, and then by free memory.

        Where workers are bound, a pool has a worker on every NUMA node before it has two on any.
        A node whose id is in `avoided` is chosen only if no other has room. Returns None if none has.
        """
        stays_near = self._has_its_nodes(resources)
        is_bound = self._has_numa and resources.may_bind

        def preference(node: Node) -> tuple[bool, bool, int, int, float, int]:
            groups = self._groups_on[node.id]
            is_near = stays_near and resources.group in groups
            other_groups = len(groups - {resources.group}) if self._groups > 1 else 0
            cores = node.cpus / (len(self._workers[node.id]) + 1)
            per_numa_node = self.count(node, resources.role) // node.numa_count if is_bound else 0
            return node.id not in avoided, is_near, -other_groups, -per_numa_node, cores, self.free_bytes(node)

        with_room = [node for node in self.allowed_nodes(resources) if self.free_bytes(node) >= resources.memory_bytes]
        return max(with_room, key=preference, default=None)

    def allowed_nodes(self, resources: Resources) -> list[Node]:
        """The nodes that could take this worker if memory did not matter."""
        limit = resources.max_per_node
        return [
            node
            for node in self.nodes
            if self.free_gpus(node) >= resources.gpus and (limit is None or self.count(node, resources.role) < limit)
        ]

    def count(self, node: Node, role: Role) -> int:
        return len(self.pool_on(node, role))

    def pool_on(self, node: Node, role: Role) -> list[Resources]:
        """Attention and prefill workers count as one pool, since they compute at the same time and divide the cores."""
        return [worker for worker in self._workers[node.id] if worker.role.kind is role.kind]

    def everyone_on(self, node: Node) -> list[Resources]:
        return list(self._everyone[node.id])

    def free_bytes(self, node: Node) -> int:
        return node.memory_bytes - self._used_bytes[node.id]

    def free_gpus(self, node: Node) -> int:
        return node.gpus - self._used_gpus[node.id]

    def _take_room(self, resources: Resources, node: Node) -> None:
        self._everyone[node.id].append(resources)
        self._used_bytes[node.id] += resources.memory_bytes
        self._used_gpus[node.id] += resources.gpus

    def _has_its_nodes(self, resources: Resources) -> bool:
        """Whether the worker's group should take no further node while its own have room.

        CPU workers share their node's cores, so they first spread over the group's share of the nodes.
        """
        if self._groups == 1:
            return False
        own_nodes = [node for node in self.nodes if resources.group in self._groups_on[node.id]]
        return bool(resources.gpus) or len(own_nodes) >= len(self.nodes) // self._groups


def assign_nodes(
    workers: Mapping[str, Resources], nodes: Sequence[Node], given_budgets: str, groups: int = 1
) -> dict[str, Node]:
    """Add workers to empty nodes: those on GPUs first, group by group, and the largest first.

    An error may quote `given_budgets`.
    """
    packer = NodePacker(nodes, groups=groups)
    if not packer.nodes:
        raise ConfigError(
            "no node of the Ray cluster offers any CPU: where a quota is below one core, `ray start` needs --num-cpus=1"
        )
    node_of = {}
    for name, own in sorted(workers.items(), key=lambda item: (-item[1].gpus, item[1].group, -item[1].memory_bytes)):
        allowed = packer.allowed_nodes(own)
        if not allowed:
            raise ConfigError(
                f"not enough nodes: cpu_workers_per_node is {own.max_per_node}, and {name} finds all"
                f" {len(packer.nodes)} taken; --min-nodes waits for more"
            )
        node = packer.choose_node(own)
        if not node:
            raise ConfigError(
                f"not enough memory: {name} needs {format_size(own.memory_bytes)}{given_budgets}, and no node has more"
                f" than {format_size(max(map(packer.free_bytes, allowed)))} left for it; all {len(workers)} workers"
                f" need {format_size(sum(other.memory_bytes for other in workers.values()))},"
                f" of {format_size(sum(other.memory_bytes for other in packer.nodes))}"
            )
        packer.add(own, node)
        node_of[name] = node
    return node_of
