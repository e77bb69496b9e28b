"""The layout that a cluster starts with. A config that can never fit the given nodes is refused here."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout import config_to_settings, memory_budgets, numa_nodes
from moesaic.cluster.layout.dense_models import config_for
from moesaic.cluster.layout.encoders import NoImagesError, fit_encoders
from moesaic.cluster.layout.long_prompts import check_long_prompts
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources, Taken
from moesaic.cluster.layout.pool_sizes import PoolSize, count_groups, prefill_pool, size_pools
from moesaic.cluster.layout.speculation import drafting_sizes
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import AttentionSettings, DeploymentSettings, WorkerSettings
from moesaic.protos.errors import ConfigError
from moesaic.workers.footprint import FootprintSettings, sequence_kv_bytes
from moesaic.workers.models.model import Model
from moesaic.workers.weight_sizes import WeightSizes

# An expert worker gets twice its part of the cores, so that it can use those of another that finishes first.
_THREADS_PER_CORE = {Role.ATTENTION: 1, Role.PREFILL: 1, Role.EXPERT: 2}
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
    deployment: DeploymentSettings
    weights: WeightSizes
    least_kv_cache_bytes: int  # with which an attention worker may start where memory is short

    @property
    def placement(self) -> Placement:
        """The first group's."""
        return self.placements[0]

    @property
    def has_tiers(self) -> bool:
        """Whether some worker has a budget for its experts, or layers that stream."""
        streams = bool(self.weights.residency(self.attention.weights_bytes).streamed)
        return streams or any(worker.settings.dram_bytes is not None for worker in self.workers)

    @property
    def last_with_experts(self) -> WorkerLayout:
        """An expert worker, or if the experts are colocated, another that holds them."""
        return [worker for worker in self.workers if worker.need.role is not Role.ENCODER][-1]

    def first(self, role: Role) -> WorkerLayout:
        return next(worker for worker in self.workers if worker.need.role == role)


def lay_out(config: Config, model: Model, nodes: Sequence[Node], deployment: int = 1, others: Taken = ()) -> Layout:
    """Raises `ConfigError` if the nodes cannot hold what the config asks for.

    `deployment` is its number. The `others` are other deployments' workers, whose room the nodes no longer offer.
    """
    check_long_prompts(config)
    model = model.with_kv_dtype(config.attention.kv_dtype)
    config = config_for(config, model.spec)
    usual = _lay_out_as_sized(config, model, nodes, deployment, others)
    for larger in numa_nodes.larger_pools(config, nodes, model.spec.experts):
        with contextlib.suppress(ConfigError):
            layout = _lay_out_as_sized(larger, model, nodes, deployment, others)
            if layout.placement.holders or _has_room_for_copies(layout, usual, model):
                return _with_encoders(config, model, nodes, layout)
    return _with_encoders(config, model, nodes, usual)


def _with_encoders(config: Config, model: Model, nodes: Sequence[Node], layout: Layout) -> Layout:
    """Add the encoder workers. Under "auto", a deployment that can have none serves only text."""
    taken = [(worker.need, worker.node) for worker in layout.workers]
    try:
        encoders = fit_encoders(config, model, layout.weights.dtype, taken, nodes, layout.attention.kv_dram_bytes)
    except NoImagesError as error:
        if wanted := or_auto(config.encoder.workers, 0):
            raise ConfigError(f"encoder.workers is {wanted}, but this model can take no images: {error}") from None
        return replace(layout, deployment=replace(layout.deployment, why_no_images=str(error)))
    workers = [replace(worker, need=encoders.with_rows(worker.need)) for worker in layout.workers]
    common = replace(workers[0].settings, device="cpu", dram_bytes=None, threads=encoders.threads)
    for number, (need, node) in enumerate(encoders.workers):
        workers.append(lay_out_worker(config, common, layout.deployment.number, number, need, node, sharers=1))
    attention = replace(layout.attention, encoding=encoders.encoding, recovery_timeout_s=config.recovery_timeout_s)
    taken = [(worker.need, worker.node) for worker in workers]
    spare_bytes = memory_budgets.spare_dram_bytes(taken, nodes, attention.kv_dram_bytes)
    deployment = replace(layout.deployment, images=encoders.images)
    return replace(
        layout, workers=workers, attention=replace(attention, spare_dram_bytes=spare_bytes), deployment=deployment
    )


def _has_room_for_copies(layout: Layout, usual: Layout, model: Model) -> bool:
    """Each colocated worker holds the whole model. That must cost neither experts in memory nor length of context."""
    context_bytes = sequence_kv_bytes(model.spec, layout.weights.dtype, layout.attention.max_model_len)
    has_context = layout.attention.kv_cache_bytes >= min(context_bytes, usual.attention.kv_cache_bytes)
    return has_context and not layout.has_tiers and all(numa_nodes.fits_its_numa_nodes(w.need) for w in layout.workers)


def _lay_out_as_sized(config: Config, model: Model, nodes: Sequence[Node], deployment: int, others: Taken) -> Layout:
    spec = model.spec
    pools = size_pools(config, sum(node.gpus for node in nodes if node.cpus))
    all_pools = pools.attention, prefill_pool(config, pools.attention.device), pools.experts
    stored_dtype = _STORED_DTYPES.get(model.weights.embedding.dtype, "float32")
    dtype = config_to_settings.choose_dtype(config, stored_dtype, pools.are_on_gpus)
    drafting, drafting_bytes = drafting_sizes(config, model, dtype)
    spec = replace(spec, drafting=drafting)
    weights = replace(WeightSizes.exact(spec, model.weights, dtype), drafting_bytes=drafting_bytes)
    if spec.routed_layers:
        memory_budgets.check_expert_budgets(config, weights)
    memory_budgets.check_dense_budget(config, weights)
    groups = range(count_groups(config))

    @functools.cache
    def place(node_numbers: tuple[int, ...]) -> Placement:
        """For the first group's workers. Groups that are spread over their nodes in the same way share the result."""
        node_ids = dict(zip(pools.experts.worker_ids(0), map(str, node_numbers), strict=True))
        loads = even_loads(spec.moe_layer_count, spec.experts, [table.sections for table in spec.memory_tables])
        return place_experts(node_ids, loads, config.experts.copies)

    @functools.cache
    def share_bytes(node_numbers: tuple[int, ...], pool: PoolSize, index: int) -> int:
        held = place(node_numbers).held_by(pool.role.worker_id(index))
        return weights.bytes_of(held) if pools.experts.workers else weights.placed_bytes

    def footprint(own: Config, pool: PoolSize, index: int) -> FootprintSettings:
        """The placement depends on the nodes, and those depend on the shares' sizes. So this assumes one node."""
        own_bytes = share_bytes((0,) * pools.experts.workers, pool, index)
        return config_to_settings.footprint_settings(own, spec, weights, pools, pool, own_bytes)

    def wanted(own: Config) -> list[dict[str, FootprintSettings]]:
        """For each group, its workers' memory settings under this config, by their ids."""
        return [
            {
                name: footprint(own, pool, index)
                for pool in all_pools
                for index, name in enumerate(pool.worker_ids(group))
            }
            for group in groups
        ]

    # The first call may give the dense weights a budget, which changes what the workers want.
    config = memory_budgets.with_fitting_dense_weights(config, spec, wanted(config), nodes)
    assigned, kv_cache_bytes = memory_budgets.fit_workers(config, spec, wanted(config), nodes)
    assigned = _bind_all(config, assigned, nodes, others)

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
        for pool in all_pools:
            for index, number in enumerate(pool.numbers(group)):
                need, node = assigned[pool.role.worker_id(number)]
                tier_bytes = need.dram_bytes if 0 < need.dram_bytes < share_bytes(node_numbers, pool, index) else None
                settings = replace(common, device=pool.device, dram_bytes=or_auto(config.experts.dram, tier_bytes))
                on_node = packer.pool_on(node, pool.role)
                sharers = numa_nodes.count_sharers(need, node, len(on_node), on_node)
                workers.append(lay_out_worker(config, settings, deployment, number, need, node, sharers))
    budgets = kv_cache_bytes, memory_budgets.kv_dram_bytes(config, assigned.values(), nodes)
    attention = config_to_settings.attention_settings(config, model, pools, *budgets, _compete_for_cores(workers))
    spare_bytes = memory_budgets.spare_dram_bytes(assigned.values(), nodes, attention.kv_dram_bytes)
    attention = replace(attention, drafting_bytes=drafting_bytes, spare_dram_bytes=spare_bytes)
    served = config_to_settings.deployment_settings(config, model, deployment)
    served = replace(
        served,
        split=attention.split,
        prefill_min_tokens=attention.prefill_min_tokens,
        step_tokens=attention.max_batch_tokens,
    )
    least_kv_bytes = sequence_kv_bytes(spec, dtype, min(attention.max_model_len, _LEAST_KV_TOKENS))
    return Layout(workers, placements, attention, served, weights, min(least_kv_bytes, kv_cache_bytes))


def _bind_all(
    config: Config, assigned: Mapping[str, tuple[Resources, Node]], nodes: Sequence[Node], others: Taken
) -> dict[str, tuple[Resources, Node]]:
    counts = Counter((need.role.attends, node.id) for need, node in assigned.values())
    packer = NodePacker(nodes, others=others)
    bound = {}
    for name, (need, node) in assigned.items():
        pool = packer.pool_on(node, need.role)
        bound[name] = (
            numa_nodes.bind(config, need, node, counts[need.role.attends, node.id], pool, packer.everyone_on(node)),
            node,
        )
        packer.add(*bound[name])
    return bound


def lay_out_worker(
    config: Config,
    common: WorkerSettings,
    deployment: int,
    number: int,
    resources: Resources,
    node: Node,
    sharers: int,
) -> WorkerLayout:
    """`sharers` counts one pool's workers on its cores. The pools take turns, so each may use all of a node's cores."""
    role = resources.role
    if role is Role.ENCODER:  # whose bits depend on its threads, so all have the same
        threads = common.threads
    else:
        cores = sum(own.cores for own in resources.numa) or node.cpus
        auto_threads = min(math.ceil(_THREADS_PER_CORE[role] * cores / sharers), cores)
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
    bound = {worker.node for worker in workers if worker.need.numa}
    return all(
        count > (sum(own.cores for own in node.numa) if node in bound else node.cpus) for node, count in threads.items()
    )
