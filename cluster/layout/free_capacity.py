"""Finding room for a worker that joins a running cluster, and for a share of the experts that has grown."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.initial import Layout, WorkerLayout, threads_for
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import expert_budget

_LEAST_SLOTS = 4


class FreeCapacity:
    """The nodes, less what their workers take once the expert pool has the size that is wanted."""

    def __init__(
        self, config: Config, layout: Layout, nodes: Sequence[Node], workers: Sequence[WorkerLayout], experts: int
    ) -> None:
        self._config, self._layout, self._nodes, self._workers = config, layout, nodes, workers
        all_bytes = sum(layout.expert_bytes) * len(layout.placement.holders[0]) if experts else 0
        share_bytes = all_bytes * min(config.experts.copies, experts) // max(experts, 1)
        self._share_bytes = min(share_bytes, or_auto(config.experts.dram, share_bytes))

    def house(self, role: Role, number: int, shunned: Collection[str] = ()) -> WorkerLayout | None:
        """None if no node has room. `shunned` nodes are a last resort."""
        first = self._layout.first(role)
        needs = [first.need]
        if role == Role.EXPERT and first.need.dram_bytes:
            needs = [replace(first.need, dram_bytes=self._share_bytes)]
            if self._config.experts.dram == "auto":  # it can do with less, and tiers
                needs += [replace(first.need, dram_bytes=self._share_bytes >> shift) for shift in range(1, 6)]
        for need in needs:
            roomy = [
                node
                for node in self._nodes
                if node.cpus
                and need.may_join(other.need for other in self._on(node))
                and self._free_bytes(node) >= need.memory_bytes
                and node.gpus - sum(other.need.gpus for other in self._on(node)) >= need.gpus
            ]
            if roomy:
                node = max(roomy, key=lambda node: (node.id not in shunned, node.cpus / (len(self._on(node)) + 1)))
                threads = threads_for(self._config, need, node, 1 + sum(w.need.role == role for w in self._on(node)))
                settings = replace(
                    first.settings, id=f"{role}-{number}", number=number, host=node.host, threads=threads
                )
                return WorkerLayout(need, node, settings)
        return None

    def dram_budget(self, worker: WorkerLayout, share_bytes: int) -> int | None:
        """For an expert worker that is to hold that much. None holds it all."""
        if self._config.experts.dram != "auto":
            return self._config.experts.dram
        own_bytes, residents = worker.need.dram_bytes, self._on(worker.node)
        free_bytes = max(worker.node.memory_bytes - sum(other.need.memory_bytes for other in residents), 0)
        part_bytes = free_bytes // max(sum(other.need.role == Role.EXPERT for other in residents), 1)
        budget_bytes = own_bytes + expert_budget(max(share_bytes - own_bytes, 0), part_bytes)
        return None if budget_bytes >= share_bytes else max(budget_bytes, _LEAST_SLOTS * max(self._layout.expert_bytes))

    def _on(self, node: Node) -> list[WorkerLayout]:
        return [worker for worker in self._workers if worker.node.id == node.id]

    def _free_bytes(self, node: Node) -> int:
        """A share that has outgrown its worker's first need counts too, unless it is on a budget anyway."""
        needs = [worker.need for worker in self._on(node)]
        grows = self._layout.workers[-1].settings.dram_bytes is None or self._config.experts.dram != "auto"
        grown = sum(max(self._share_bytes - need.dram_bytes, 0) for need in needs if need.role == Role.EXPERT and grows)
        return node.memory_bytes - sum(need.memory_bytes for need in needs) - grown
