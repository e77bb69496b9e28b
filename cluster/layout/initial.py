"""The layout that a cluster starts with. A config that can never fit the given nodes is refused here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.config_to_settings import (
    attention_settings,
    common_worker_settings,
    footprint_settings,
    router_settings,
    thread_count,
)
from moesaic.cluster.layout.memory_budgets import Assignment, check_expert_budgets, fit_workers
from moesaic.cluster.layout.node_assignment import Node, Resources
from moesaic.cluster.layout.pool_sizes import Pools, size_pools
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import AttentionSettings, RouterSettings, WorkerSettings
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.model import Model
from moesaic.workers.weight_sizes import WeightSizes


@dataclass(frozen=True)
class WorkerLayout:
    """One worker's resources, node and settings."""

    need: Resources
    node: Node
    settings: WorkerSettings


@dataclass(frozen=True)
class Layout:
    """Everything that the controller needs to start a cluster: its first workers, their experts, and all settings."""

    workers: list[WorkerLayout]
    placement: Placement
    attention: AttentionSettings
    router: RouterSettings
    weights: WeightSizes

    def first(self, role: Role) -> WorkerLayout:
        return next(worker for worker in self.workers if worker.need.role == role)

    def bytes_of(self, experts: Iterable[tuple[int, int]]) -> int:
        """The size of these (layer, expert) pairs together."""
        return self.weights.bytes_of(experts)


def lay_out(config: Config, model: Model, nodes: Sequence[Node]) -> Layout:
    """Raises `ConfigError` if the nodes cannot hold what the config asks for."""
    spec = model.spec
    dtype = or_auto(config.dtype, "bfloat16" if model.weights.embedding.dtype == "BF16" else "float32")
    weights = WeightSizes.exact(model.weights, dtype)
    pools = size_pools(config, sum(node.gpus for node in nodes if node.cpus))
    check_expert_budgets(config, weights)

    # The placement depends on the nodes, and those depend on the shares' sizes. So a placement without nodes is first.
    shares = _share_bytes(spec, weights, pools, _place(config, spec, dict.fromkeys(pools.experts.worker_ids, "")))
    wanted = {
        name: replace(footprint_settings(config, spec, weights, pools, pool), share_bytes=shares.get(name, 0))
        for pool in pools
        for name in pool.worker_ids
    }
    assignment = fit_workers(config, spec, wanted, nodes)
    placement = _place(config, spec, {name: assignment.nodes[name].id for name in pools.experts.worker_ids})

    common = common_worker_settings(config, model, dtype)
    workers = _worker_layouts(config, common, pools, assignment, _share_bytes(spec, weights, pools, placement))
    attention = attention_settings(config, spec, pools, assignment.kv_cache_bytes, _compete_for_cores(workers))
    return Layout(workers, placement, attention, router_settings(config, model, common.secret), weights)


def _place(config: Config, spec: ModelSpec, node_ids: Mapping[str, str]) -> Placement:
    return place_experts(node_ids, even_loads(spec.moe_layer_count, spec.experts), config.experts.copies)


def _share_bytes(spec: ModelSpec, weights: WeightSizes, pools: Pools, placement: Placement) -> dict[str, int]:
    """The size of the experts of each worker that holds any."""
    if not pools.experts.workers:
        return dict.fromkeys(pools.attention.worker_ids, weights.all_experts_bytes(spec))
    return {name: weights.bytes_of(placement.held_by(name)) for name in pools.experts.worker_ids}


def _worker_layouts(
    config: Config, common: WorkerSettings, pools: Pools, assignment: Assignment, share_bytes: Mapping[str, int]
) -> list[WorkerLayout]:
    workers = []
    for pool in pools:
        workers_on = Counter(assignment.nodes[name] for name in pool.worker_ids)
        for number, name in enumerate(pool.worker_ids):
            resources = assignment.resources[name]
            node = assignment.nodes[name]
            is_tiered = 0 < resources.dram_bytes < share_bytes.get(name, 0)
            settings = replace(
                common,
                id=name,
                number=number,
                host=node.host,
                device=pool.device,
                threads=thread_count(config, resources, node, workers_on[node]),
                dram_bytes=or_auto(config.experts.dram, resources.dram_bytes if is_tiered else None),
            )
            workers.append(WorkerLayout(resources, node, settings))
    return workers


def _compete_for_cores(workers: Sequence[WorkerLayout]) -> bool:
    """Whether all workers run on the CPUs of one node, and have more threads than it has cores."""
    node = workers[0].node
    if any(worker.need.gpus or worker.node != node for worker in workers):
        return False
    return sum(worker.settings.threads for worker in workers) > node.cpus
