"""Choosing a node for each worker. The first workers and those that join later are assigned by the same rule."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Resources:
    """What a worker takes from its node. GPU memory is left out, since only the worker can tell whether it fits."""

    role: Role
    device: str
    reserved_bytes: int = 0  # host memory for everything but its experts
    dram_bytes: int = 0  # host memory for its experts
    max_per_node: int | None = None  # the most workers of its pool that one node may have

    @property
    def gpus(self) -> int:
        return 1 if self.device == "cuda" else 0

    @property
    def memory_bytes(self) -> int:
        return self.reserved_bytes + self.dram_bytes


class NodePacker:
    """A record of the workers on each node, which chooses the node for one more."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = [node for node in nodes if node.cpus]  # a node without CPUs, such as a head, is not for workers
        self._workers: defaultdict[str, list[Resources]] = defaultdict(list)

    def add(self, resources: Resources, node: Node) -> None:
        self._workers[node.id].append(resources)

    def choose_node(self, resources: Resources, avoided: Collection[str] = ()) -> Node | None:
        """Among the nodes with room, the one with the most cores per worker, and then with the most free memory.

        A node whose id is in `avoided` is chosen only if no other has room. Returns None if none has.
        """

        def preference(node: Node) -> tuple[bool, float, int]:
            return node.id not in avoided, node.cpus / (len(self._workers[node.id]) + 1), self.free_bytes(node)

        with_room = [node for node in self.allowed_nodes(resources) if self.free_bytes(node) >= resources.memory_bytes]
        return max(with_room, key=preference, default=None)

    def allowed_nodes(self, resources: Resources) -> list[Node]:
        """The nodes that could take this worker if memory did not matter."""
        limit = resources.max_per_node
        return [
            node
            for node in self.nodes
            if node.gpus - sum(worker.gpus for worker in self._workers[node.id]) >= resources.gpus
            and (limit is None or self.count(node, resources.role) < limit)
        ]

    def count(self, node: Node, role: Role) -> int:
        """The number of that pool's workers on the node."""
        return len([worker for worker in self._workers[node.id] if worker.role == role])

    def free_bytes(self, node: Node) -> int:
        return node.memory_bytes - sum(worker.memory_bytes for worker in self._workers[node.id])


def assign_nodes(workers: Mapping[str, Resources], nodes: Sequence[Node], given_budgets: str) -> dict[str, Node]:
    """Add workers to empty nodes one by one: those on GPUs first, and larger ones before smaller ones.

    If memory runs out, the error quotes `given_budgets`.
    """
    packer = NodePacker(nodes)
    if not packer.nodes:
        raise ConfigError(
            "no node of the Ray cluster offers any CPU: where a quota is below one core, `ray start` needs --num-cpus=1"
        )
    node_of = {}
    for worker_id in sorted(workers, key=lambda own: (workers[own].gpus, workers[own].memory_bytes), reverse=True):
        node = packer.choose_node(workers[worker_id])
        if not node:
            raise ConfigError(_explain_no_room(packer, worker_id, workers, given_budgets))
        packer.add(workers[worker_id], node)
        node_of[worker_id] = node
    return node_of


def _explain_no_room(packer: NodePacker, worker_id: str, workers: Mapping[str, Resources], given_budgets: str) -> str:
    resources = workers[worker_id]
    allowed = packer.allowed_nodes(resources)
    if not allowed:
        return (
            f"not enough nodes: cpu_workers_per_node is {resources.max_per_node}, and {worker_id} finds all"
            f" {len(packer.nodes)} taken; --min-nodes waits for more"
        )
    return (
        f"not enough memory: {worker_id} needs {format_size(resources.memory_bytes)}{given_budgets}, and no node has"
        f" more than {format_size(max(map(packer.free_bytes, allowed)))} left for it; all {len(workers)} workers need"
        f" {format_size(sum(other.memory_bytes for other in workers.values()))},"
        f" of {format_size(sum(node.memory_bytes for node in packer.nodes))}"
    )
