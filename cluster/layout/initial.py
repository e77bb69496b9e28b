"""The layout that a cluster starts with. A config that can never fit the given nodes is refused here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout import config_to_settings
from moesaic.cluster.layout.memory_budgets import check_expert_budgets, fit_workers
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources
from moesaic.cluster.layout.pool_sizes import size_pools
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import AttentionSettings, RouterSettings, WorkerSettings
from moesaic.workers.models.model import Model
from moesaic.workers.weight_sizes import WeightSizes

# An expert worker gets twice its part of the cores, so that it can use those of another that finishes first.
_THREADS_PER_CORE = {Role.ATTENTION: 1, Role.EXPERT: 2}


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


def lay_out(config: Config, model: Model, nodes: Sequence[Node]) -> Layout:
    """Raises `ConfigError` if the nodes cannot hold what the config asks for."""
    spec = model.spec
    dtype = or_auto(config.dtype, "bfloat16" if model.weights.embedding.dtype == "BF16" else "float32")
    weights = WeightSizes.exact(spec, model.weights, dtype)
    pools = size_pools(config, sum(node.gpus for node in nodes if node.cpus))
    check_expert_budgets(config, weights)

    # The placement depends on the nodes, and those depend on the shares' sizes. So a placement without nodes is first.
    loads = even_loads(spec.moe_layer_count, spec.experts)
    placement = place_experts(dict.fromkeys(pools.experts.worker_ids, ""), loads, config.experts.copies)

    def share_bytes(placement: Placement, name: str) -> int:
        return weights.bytes_of(placement.held_by(name)) if pools.experts.workers else weights.all_experts_bytes

    wanted = {
        name: config_to_settings.footprint_settings(config, spec, weights, pools, pool, share_bytes(placement, name))
        for pool in pools
        for name in pool.worker_ids
    }
    assigned, kv_cache_bytes = fit_workers(config, spec, wanted, nodes)
    node_ids = {name: node.id for name, (resources, node) in assigned.items() if resources.role == Role.EXPERT}
    placement = place_experts(node_ids, loads, config.experts.copies)

    common = config_to_settings.common_worker_settings(config, model, dtype)
    packer = NodePacker(nodes, assigned.values())
    workers = []
    for pool in pools:
        for number, name in enumerate(pool.worker_ids):
            resources, node = assigned[name]
            tier_bytes = resources.dram_bytes if 0 < resources.dram_bytes < share_bytes(placement, name) else None
            settings = replace(common, device=pool.device, dram_bytes=or_auto(config.experts.dram, tier_bytes))
            workers.append(lay_out_worker(config, settings, number, resources, node, packer.count(node, pool.role)))
    attention = config_to_settings.attention_settings(config, spec, pools, kv_cache_bytes, _compete_for_cores(workers))
    router = config_to_settings.router_settings(config, model, common.secret)
    return Layout(workers, placement, attention, router, weights)


def lay_out_worker(
    config: Config, common: WorkerSettings, number: int, resources: Resources, node: Node, workers_on_node: int
) -> WorkerLayout:
    """`workers_on_node` counts one pool only. The pools take turns, so each may use all of a node's cores."""
    role = resources.role
    auto_threads = min(math.ceil(_THREADS_PER_CORE[role] * node.cpus / workers_on_node), node.cpus)
    threads = 1 if resources.gpus else or_auto(getattr(config, role.key).threads, auto_threads)
    settings = replace(common, id=role.worker_id(number), number=number, host=node.host, threads=threads)
    return WorkerLayout(resources, node, settings)


def _compete_for_cores(workers: Sequence[WorkerLayout]) -> bool:
    """Whether all workers run on the CPUs of one node, and have more threads than it has cores."""
    node = workers[0].node
    if any(worker.need.gpus or worker.node != node for worker in workers):
        return False
    return sum(worker.settings.threads for worker in workers) > node.cpus
