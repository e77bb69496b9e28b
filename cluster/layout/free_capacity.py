"""Finding room in a running cluster: for a worker that joins it, and for a worker that is given more experts."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.initial import Layout, WorkerLayout, lay_out_worker
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources
from moesaic.protos.contracts.roles import Role
from moesaic.workers.footprint import dram_budget

_MIN_DRAM_EXPERTS = 4  # a running worker's budget holds this many, however full its node is
_MAX_HALVINGS = 5  # of a new worker's automatic budget, in the search for a node


class FreeCapacity:
    """What the nodes have left, once each of the `groups` has `pool_size` expert workers with equal shares."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        nodes: Sequence[Node],
        workers: Sequence[WorkerLayout],
        pool_size: int,
        groups: int = 1,
    ) -> None:
        self._config = config
        self._layout = layout
        self._nodes = nodes
        self._workers = workers
        self._groups = groups
        self._roles_without_room: set[Role] = set()
        share_bytes = layout.weights.all_experts_bytes * min(config.experts.copies, pool_size) // max(pool_size, 1)
        self._dram_bytes = min(share_bytes, or_auto(config.experts.dram, share_bytes))  # that an expert worker wants

    def assign_node(
        self, role: Role, number: int, avoided: Collection[str] = (), group: int = 0
    ) -> WorkerLayout | None:
        """Lay out a new worker and take its room, or return None. The `avoided` nodes are a last resort."""
        if role in self._roles_without_room:
            return None
        packer = self._packer
        first = self._layout.first(role)
        for resources in self._acceptable_resources(replace(first.need, group=group)):
            if node := packer.choose_node(resources, avoided):
                packer.add(self._with_full_share(resources), node)
                return lay_out_worker(self._config, first.settings, number, resources, node, packer.count(node, role))
        self._roles_without_room.add(role)
        return None

    def dram_budget(self, worker: WorkerLayout, share_bytes: int) -> int | None:
        """The budget of an expert worker that is to serve experts of this size. None means that it holds them all."""
        if self._config.experts.dram != "auto":
            return self._config.experts.dram
        packer = NodePacker(self._nodes, [(own.need, own.node) for own in self._workers if own.node == worker.node])
        free_bytes = max(packer.free_bytes(worker.node), 0) // max(packer.count(worker.node, Role.EXPERT), 1)
        own_bytes = worker.need.dram_bytes
        budget_bytes = own_bytes + dram_budget(max(share_bytes - own_bytes, 0), free_bytes)
        if budget_bytes >= share_bytes:
            return None
        return max(budget_bytes, _MIN_DRAM_EXPERTS * max(self._layout.weights.expert_bytes))

    @functools.cached_property
    def _packer(self) -> NodePacker:
        workers = [(self._with_full_share(own.need), own.node) for own in self._workers]
        return NodePacker(self._nodes, workers, self._groups)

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
