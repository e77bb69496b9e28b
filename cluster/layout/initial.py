"""The layout that a cluster starts with. A config that can never fit the given nodes is refused here."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout import config_to_settings
from moesaic.cluster.layout.dense_models import config_for
from moesaic.cluster.layout.memory_budgets import check_expert_budgets, fit_workers
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources
from moesaic.cluster.layout.pool_sizes import PoolSize, count_groups, size_pools
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import AttentionSettings, RouterSettings, WorkerSettings
from moesaic.workers.footprint import FootprintSettings, sequence_kv_bytes
from moesaic.workers.models.model import Model
from moesaic.workers.weight_sizes import WeightSizes

# An expert worker gets twice its part of the cores, so that it can use those of another that finishes first.
_THREADS_PER_CORE = {Role.ATTENTION: 1, Role.EXPERT: 2}
_LEAST_KV_TOKENS = 8192
_STORED_DTYPES = {"BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class WorkerLayout:
    """One worker's resources, node and settings."""

    need: Resources
    node: Node
    settings: WorkerSettings
    small_kv_cache_bytes: int | None = None  # if it is an attention worker that has less memory than its pool should


@dataclass(frozen=True)
class Layout:
    """All that the controller needs to start a deployment: its first workers, their experts, and all settings."""

    workers: list[WorkerLayout]
    placements: list[Placement]  # of each group
    attention: AttentionSettings
    router: RouterSettings
    weights: WeightSizes
    least_kv_cache_bytes: int  # with which an attention worker may start where memory is short

    @property
    def placement(self) -> Placement:
        """The first group's."""
        return self.placements[0]

    def first(self, role: Role) -> WorkerLayout:
        return next(worker for worker in self.workers if worker.need.role == role)


def lay_out(config: Config, model: Model, nodes: Sequence[Node], deployment: int = 1) -> Layout:
    """`deployment` is its number. Raises `ConfigError` if the nodes cannot hold what the config asks for."""
    spec = model.spec
    config = config_for(config, spec)
    pools = size_pools(config, sum(node.gpus for node in nodes if node.cpus))
    stored_dtype = _STORED_DTYPES.get(model.weights.embedding.dtype, "float32")
    dtype = config_to_settings.choose_dtype(config, stored_dtype, pools.are_on_gpus)
    weights = WeightSizes.exact(spec, model.weights, dtype)
    if spec.routed_layers:
        check_expert_budgets(config, weights)
    groups = range(count_groups(config))

    @functools.cache
    def place(node_numbers: tuple[int, ...]) -> Placement:
        """For the first group's workers. Groups that are spread over their nodes in the same way share the result."""
        node_ids = dict(zip(pools.experts.worker_ids(0), map(str, node_numbers), strict=True))
        return place_experts(node_ids, even_loads(spec.moe_layer_count, spec.experts), config.experts.copies)

    @functools.cache
    def share_bytes(node_numbers: tuple[int, ...], pool: PoolSize, index: int) -> int:
        held = place(node_numbers).held_by(pool.role.worker_id(index))
        return weights.bytes_of(held) if pools.experts.workers else weights.all_experts_bytes

    def footprint(pool: PoolSize, index: int) -> FootprintSettings:
        """The placement depends on the nodes, and those depend on the shares' sizes. So this assumes one node."""
        own_bytes = share_bytes((0,) * pools.experts.workers, pool, index)
        return config_to_settings.footprint_settings(config, spec, weights, pools, pool, own_bytes)

    wanted = [
        {name: footprint(pool, index) for pool in pools for index, name in enumerate(pool.worker_ids(group))}
        for group in groups
    ]
    assigned, kv_cache_bytes = fit_workers(config, spec, wanted, nodes)

    common = config_to_settings.common_worker_settings(config, model, dtype, pools)
    packer = NodePacker(nodes, assigned.values())
    workers = []
    placements = []
    for group in groups:
        holders = pools.experts.worker_ids(group)
        holder_nodes = [assigned[name][1] for name in holders]
        node_numbers = tuple(map(holder_nodes.index, holder_nodes))
        ids = [_unique_id(name, deployment) for name in holders]
        placements.append(place(node_numbers).renamed(dict(zip(pools.experts.worker_ids(0), ids, strict=True))))
        for pool in pools:
            for index, number in enumerate(pool.numbers(group)):
                need, node = assigned[pool.role.worker_id(number)]
                tier_bytes = need.dram_bytes if 0 < need.dram_bytes < share_bytes(node_numbers, pool, index) else None
                settings = replace(common, device=pool.device, dram_bytes=or_auto(config.experts.dram, tier_bytes))
                on_node = packer.count(node, pool.role)
                workers.append(lay_out_worker(config, settings, deployment, number, need, node, on_node))
    attention = config_to_settings.attention_settings(config, spec, pools, kv_cache_bytes, _compete_for_cores(workers))
    served = config_to_settings.deployment_settings(config, model, deployment)
    router = config_to_settings.router_settings(config, served, common.secret)
    least_kv_bytes = sequence_kv_bytes(spec, dtype, min(attention.max_model_len, _LEAST_KV_TOKENS))
    return Layout(workers, placements, attention, router, weights, min(least_kv_bytes, kv_cache_bytes))


def lay_out_worker(
    config: Config,
    common: WorkerSettings,
    deployment: int,
    number: int,
    resources: Resources,
    node: Node,
    workers_on_node: int,
) -> WorkerLayout:
    """`workers_on_node` counts one pool only. The pools take turns, so each may use all of a node's cores."""
    role = resources.role
    auto_threads = min(math.ceil(_THREADS_PER_CORE[role] * node.cpus / workers_on_node), node.cpus)
    threads = 1 if resources.gpus else or_auto(getattr(config, role.key).threads, auto_threads)
    settings = replace(
        common, id=_unique_id(role.worker_id(number), deployment), number=number, host=node.host, threads=threads
    )
    return WorkerLayout(resources, node, settings)


def _unique_id(worker_id: str, deployment: int) -> str:
    return worker_id if deployment == 1 else f"{worker_id}@{deployment}"


def _compete_for_cores(workers: Sequence[WorkerLayout]) -> bool:
    """Whether each group's workers all run on the CPUs of one node, which has more threads than cores."""
    node_of = {worker.need.group: worker.node for worker in workers}
    if any(worker.need.gpus or worker.node != node_of[worker.need.group] for worker in workers):
        return False
    threads = Counter[Node]()
    for worker in workers:
        threads[worker.node] += worker.settings.threads
    return all(count > node.cpus for node, count in threads.items())
