"""Finding room in a running cluster: for a worker that joins it, and for a worker that is given more experts."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.config_to_settings import thread_count
from moesaic.cluster.layout.initial import Layout, WorkerLayout
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources
from moesaic.protos.contracts.roles import Role
from moesaic.workers.footprint import dram_budget

_MIN_DRAM_EXPERTS = 4  # a running worker's budget holds this many, however full its node is
_MAX_HALVINGS = 5  # of a new worker's automatic budget, in the search for a node


class FreeCapacity:
    """What the nodes have left, once the expert pool has `expert_workers` workers with equal shares."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        nodes: Sequence[Node],
        workers: Sequence[WorkerLayout],
        expert_workers: int,
    ) -> None:
        self._config = config
        self._layout = layout
        self._nodes = nodes
        self._workers = workers
        all_bytes = sum(layout.weights.expert_bytes) * len(layout.placement.holders[0]) if expert_workers else 0
        share_bytes = all_bytes * min(config.experts.copies, expert_workers) // max(expert_workers, 1)
        self._dram_bytes = min(share_bytes, or_auto(config.experts.dram, share_bytes))  # that an expert worker wants

    def house(self, role: Role, number: int, avoided: Collection[str] = ()) -> WorkerLayout | None:
        """Assign a node to a new worker, or return None if none has room. The `avoided` nodes are a last resort."""
        packer = NodePacker(self._nodes)
        for worker in self._workers:
            packer.add(self._with_full_share(worker.need), worker.node)
        first = self._layout.first(role)
        for resources in self._acceptable_resources(first.need):
            if node := packer.choose_node(resources, avoided):
                threads = thread_count(self._config, resources, node, packer.count(node, role) + 1)
                name = role.worker_id(number)
                settings = replace(first.settings, id=name, number=number, host=node.host, threads=threads)
                return WorkerLayout(resources, node, settings)
        return None

    def dram_budget(self, worker: WorkerLayout, share_bytes: int) -> int | None:
        """The budget of an expert worker that is to serve experts of this size. None means that it holds them all."""
        if self._config.experts.dram != "auto":
            return self._config.experts.dram
        packer = NodePacker(self._nodes)
        for other in self._workers:
            packer.add(other.need, other.node)
        free_bytes = max(packer.free_bytes(worker.node), 0) // max(packer.count(worker.node, Role.EXPERT), 1)
        own_bytes = worker.need.dram_bytes
        budget_bytes = own_bytes + dram_budget(max(share_bytes - own_bytes, 0), free_bytes)
        if budget_bytes >= share_bytes:
            return None
        return max(budget_bytes, _MIN_DRAM_EXPERTS * max(self._layout.weights.expert_bytes))

    def _acceptable_resources(self, first: Resources) -> list[Resources]:
        """What a new worker can start with, best first. With an automatic budget it can take less, and use tiers."""
        if first.role != Role.EXPERT or not first.dram_bytes:
            return [first]
        max_halvings = _MAX_HALVINGS if self._config.experts.dram == "auto" else 0
        return [replace(first, dram_bytes=self._dram_bytes >> halvings) for halvings in range(max_halvings + 1)]

    def _with_full_share(self, resources: Resources) -> Resources:
        """An expert worker may hold more than it started with, unless a lack of memory limited it from the start."""
        started_in_tiers = self._layout.workers[-1].settings.dram_bytes is not None
        if resources.role != Role.EXPERT or (started_in_tiers and self._config.experts.dram == "auto"):
            return resources
        return replace(resources, dram_bytes=max(resources.dram_bytes, self._dram_bytes))
