"""Finding room in a running cluster: for a worker that joins it, and for a worker that is given more experts."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.initial import Layout, WorkerLayout, lay_out_worker
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources, Taken
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.roles import Role
from moesaic.workers.footprint import dram_budget, min_expert_budget

_MIN_DRAM_EXPERTS = 4  # a running worker's budget holds this many, however full its node is
_MAX_HALVINGS = 5  # of a new worker's automatic budget, in the search for a node


class FreeCapacity:
    """What the nodes have left, once each of the `groups` has `pool_size` expert workers with equal shares.

    `others` are the workers of other deployments. A deployment that `is_cramped` by one that it replaces starts its
    workers with whatever memory there is, and they keep to that.
    """

    def __init__(
        self,
        config: Config,
        layout: Layout,
        nodes: Sequence[Node],
        workers: Sequence[WorkerLayout],
        pool_size: int,
        groups: int = 1,
        others: Taken = (),
        is_cramped: bool = False,
    ) -> None:
        self._config = config
        self._layout = layout
        self._nodes = nodes
        self._workers = workers
        self._groups = groups
        self._others = list(others)
        self._is_cramped = is_cramped
        self._roles_without_room: set[Role] = set()
        share_bytes = layout.weights.all_experts_bytes * min(config.experts.copies, pool_size) // max(pool_size, 1)
        self._dram_bytes = min(share_bytes, or_auto(config.experts.dram, share_bytes))  # that an expert worker wants

    @property
    def taken(self) -> list[tuple[Resources, Node]]:
        """The room that this deployment's workers have."""
        return [(self._with_full_share(own.need), own.node) for own in self._workers]

    def assign_node(
        self, role: Role, number: int, avoided: Collection[str] = (), group: int = 0
    ) -> WorkerLayout | None:
        """Lay out a new worker and take its room, or return None. The `avoided` nodes are a last resort."""
        if role in self._roles_without_room:
            return None
        packer = self._packer
        first = self._layout.first(role)
        for resources, kv_cache_bytes in self._acceptable_resources(replace(first.need, group=group)):
            if node := packer.choose_node(resources, avoided):
                packer.add(self._with_full_share(resources), node)
                settings = first.settings
                if kv_cache_bytes and resources.dram_bytes < first.need.dram_bytes:
                    settings = replace(settings, dram_bytes=resources.dram_bytes)
                deployment = self._layout.router.deployment.number
                leaving = [own for own in self._workers if own.small_kv_cache_bytes and own.node == node]
                on_node = packer.count(node, role) - (0 if self._is_cramped or role is Role.EXPERT else len(leaving))
                worker = lay_out_worker(self._config, settings, deployment, number, resources, node, on_node)
                return replace(worker, small_kv_cache_bytes=kv_cache_bytes)
        self._roles_without_room.add(role)
        return None

    def describe_lack(self, role: Role) -> str:
        """Why `assign_node` found no room."""
        least, _ = self._acceptable_resources(self._layout.first(role).need)[-1]
        if not (allowed := self._packer.allowed_nodes(least)):
            return f"no {'GPU' if least.gpus else 'node'} is left for its {role} worker"
        most_bytes = max(0, *map(self._packer.free_bytes, allowed))
        return f"its {role} worker needs {format_size(least.memory_bytes)}, and {format_size(most_bytes)} are left"

    def dram_budget(self, worker: WorkerLayout, share_bytes: int) -> int | None:
        """The budget of an expert worker that is to serve experts of this size. None means that it holds them all."""
        if self._config.experts.dram != "auto":
            return self._config.experts.dram
        neighbours = [(own.need, own.node) for own in self._workers if own.node == worker.node]
        packer = NodePacker(self._nodes, neighbours, others=self._others)
        free_bytes = max(packer.free_bytes(worker.node), 0) // max(packer.count(worker.node, Role.EXPERT), 1)
        own_bytes = worker.need.dram_bytes
        budget_bytes = own_bytes + dram_budget(max(share_bytes - own_bytes, 0), 0 if self._is_cramped else free_bytes)
        if budget_bytes >= share_bytes:
            return None
        return max(budget_bytes, _MIN_DRAM_EXPERTS * max(self._layout.weights.expert_bytes))

    @functools.cached_property
    def _packer(self) -> NodePacker:
        return NodePacker(self._nodes, self.taken, self._groups, self._others)

    def _acceptable_resources(self, first: Resources) -> list[tuple[Resources, int | None]]:
        """What a new worker can start with, best first, and `WorkerLayout.small_kv_cache_bytes` for each.

        With an automatic budget it can take less, and use tiers.
        """
        max_halvings = _MAX_HALVINGS if self._config.experts.dram == "auto" else 0
        if first.role == Role.ATTENTION:
            if not self._is_cramped:
                return [(first, None)]
            smaller = [self._smaller_attention(first, halvings) for halvings in range(1, _MAX_HALVINGS + 1)]
            return [own for own in ((first, None), *smaller[:-1]) if self._leaves_room_for_experts(own[0])] + smaller[
                -1:
            ]
        if not first.dram_bytes:
            return [(first, None)]
        return [(replace(first, dram_bytes=self._dram_bytes >> halvings), None) for halvings in range(max_halvings + 1)]

    def _leaves_room_for_experts(self, attention: Resources) -> bool:
        """An attention worker is laid out before the expert workers that it needs, so it must not take all there is."""
        if not self._layout.placement.holders or any(own.need.role is Role.EXPERT for own in self._workers):
            return True
        copies = self._config.experts.copies
        experts_bytes = copies * (self._layout.first(Role.EXPERT).need.reserved_bytes + self._dram_bytes)
        return bool(
            self._packer.choose_node(replace(attention, reserved_bytes=attention.reserved_bytes + experts_bytes))
        )

    def _smaller_attention(self, first: Resources, halvings: int) -> tuple[Resources, int]:
        """Its KV cache and any colocated experts get less, unless the config gives their sizes."""
        kv_bytes = full_kv_bytes = self._layout.attention.kv_cache_bytes
        if self._config.attention.kv_cache == "auto" and not first.gpus:
            kv_bytes = max(kv_bytes >> halvings, self._layout.least_kv_cache_bytes)
        dram_bytes = first.dram_bytes
        if dram_bytes and self._config.experts.dram == "auto":
            dram_bytes = min(max(dram_bytes >> halvings, min_expert_budget("dram", self._layout.weights)), dram_bytes)
        reserved_bytes = first.reserved_bytes - full_kv_bytes + kv_bytes
        return replace(first, reserved_bytes=reserved_bytes, dram_bytes=dram_bytes), kv_bytes

    def _with_full_share(self, resources: Resources) -> Resources:
        """An expert worker may hold more than it started with, unless a lack of memory limited it from the start."""
        started_in_tiers = self._layout.workers[-1].settings.dram_bytes is not None
        keeps_budget = (started_in_tiers or self._is_cramped) and self._config.experts.dram == "auto"
        if resources.role != Role.EXPERT or keeps_budget:
            return resources
        return replace(resources, dram_bytes=max(resources.dram_bytes, self._dram_bytes))
