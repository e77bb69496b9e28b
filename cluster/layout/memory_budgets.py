"""Fitting a cluster's first workers on its nodes, and dividing each node's memory between experts and KV caches."""

import bisect
import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources, assign_nodes
from moesaic.cluster.layout.pool_sizes import count_groups, most_groups
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import ConfigError
from moesaic.workers import footprint
from moesaic.workers.footprint import FootprintSettings
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.weight_sizes import WeightSizes

_SHORTEST_CONTEXT = 1024  # tokens. Dense weights do not fit if they leave less memory than their KV cache takes.


def check_expert_budgets(config: Config, weights: WeightSizes) -> None:
    """This is a rough check before anything starts. A worker knows its kernels' exact sizes, and checks again."""
    for tier, budget in (("dram", config.experts.dram), ("hbm", config.experts.hbm)):
        min_bytes = footprint.min_expert_budget(tier, weights)
        if budget != "auto" and budget < min_bytes:
            raise ConfigError(
                f"experts.{tier} is {format_size(budget)}, and running one expert at a time takes"
                f" {format_size(min_bytes)}"
            )


def check_dense_budget(config: Config, weights: WeightSizes) -> None:
    if config.attention.weights != "auto" and config.attention.weights < weights.least_dense_bytes:
        raise ConfigError(
            f"attention.weights is {format_size(config.attention.weights)}, and the embedding, the head and the slots"
            f" through which layers stream take {format_size(weights.least_dense_bytes)}"
            f" ({weights.least_dense_bytes} bytes)"
        )


def with_fitting_dense_weights(
    config: Config, spec: ModelSpec, groups: Sequence[Mapping[str, FootprintSettings]], nodes: Sequence[Node]
) -> Config:
    """Give "auto" a size if CPU workers fit only with layers that stream. A GPU worker decides by itself."""
    first = next(worker for worker in groups[0].values() if worker.role.attends)
    if config.attention.weights != "auto" or first.device != "cpu":
        return config

    weights = first.weights
    kv_bytes = footprint.sequence_kv_bytes(spec, weights.dtype, min(first.max_model_len, _SHORTEST_CONTEXT))

    def is_too_much(dense_bytes: int) -> bool:
        least = partial(replace, dense_bytes=dense_bytes, kv_cache_bytes=first.kv_cache_bytes or kv_bytes)
        wanted = {
            name: replace(_resources(config, spec, least(own), number), dram_bytes=0)
            for number, group in enumerate(groups)
            for name, own in group.items()
        }
        with contextlib.suppress(ConfigError):
            assign_nodes(wanted, nodes, "", most_groups(config))
            return False
        return True

    if not is_too_much(weights.dense_bytes) or is_too_much(weights.least_dense_bytes):
        return config
    too_much = bisect.bisect_left(range(weights.dense_bytes), True, lo=weights.least_dense_bytes, key=is_too_much)
    attention = config.attention.model_copy(update={"weights": footprint.dense_budget(weights, too_much - 1)})
    return config.model_copy(update={"attention": attention})


def fit_workers(
    config: Config, spec: ModelSpec, groups: Sequence[Mapping[str, FootprintSettings]], nodes: Sequence[Node]
) -> tuple[dict[str, tuple[Resources, Node]], int]:
    """Each worker's resources and node, and the size of a KV cache. Experts get their memory before the caches do."""
    workers = {name: own for group in groups for name, own in group.items()}
    group_of = {name: number for number, group in enumerate(groups) for name in group}
    wanted = {name: _resources(config, spec, own, group_of[name]) for name, own in workers.items()}
    assigned = _fit_experts(config, wanted, nodes)
    packer = NodePacker(nodes, assigned.values())
    attention = {name: node for name, (resources, node) in assigned.items() if resources.role.attends}
    spare_bytes = min(packer.free_bytes(node) // packer.count(node, Role.ATTENTION) for node in attention.values())
    kv_bytes = _kv_cache_bytes(config, spec, workers[next(iter(attention))], spare_bytes)
    for name, node in attention.items():
        worker = replace(workers[name], kv_cache_bytes=kv_bytes, dram_bytes=assigned[name][0].dram_bytes)
        assigned[name] = _resources(config, spec, worker, group_of[name]), node
    return assigned, kv_bytes


def kv_dram_bytes(config: Config, assigned: Collection[tuple[Resources, Node]], nodes: Sequence[Node]) -> int:
    """The budget of each node's KV tier in DRAM, out of what the workers leave."""
    attention = config.attention
    for key, size in (("kv_dram", attention.kv_dram), ("kv_disk", attention.kv_disk)):
        if size not in ("auto", 0) and not attention.prefix_cache:
            raise ConfigError(f"attention.{key} is a tier of the prefix cache, but attention.prefix_cache is false")
    packer = NodePacker(nodes, assigned)
    workers = [(need, node) for need, node in assigned if need.role.attends]
    spare_bytes = max(min(packer.free_bytes(node) for _, node in workers), 0)
    auto_bytes = footprint.kv_dram_budget(workers[0][0].device, spare_bytes) if attention.prefix_cache else 0
    if (size_bytes := or_auto(attention.kv_dram, auto_bytes)) > spare_bytes:
        raise ConfigError(
            f"attention.kv_dram is {format_size(size_bytes)}, but the workers leave only {format_size(spare_bytes)} of"
            " their node's memory"
        )
    return size_bytes


def spare_dram_bytes(assigned: Collection[tuple[Resources, Node]], nodes: Sequence[Node], kv_dram_bytes: int) -> int:
    """Each attention worker's part of what the workers and the KV tier leave of their node's memory."""
    packer = NodePacker(nodes, assigned)
    with_attention = {node for need, node in assigned if need.role.attends}
    parts = ((packer.free_bytes(node) - kv_dram_bytes) // packer.count(node, Role.ATTENTION) for node in with_attention)
    return max(min(parts), 0)


def _resources(config: Config, spec: ModelSpec, worker: FootprintSettings, group: int) -> Resources:
    memory = footprint.footprint(spec, worker)
    max_per_node = or_auto(config.cpu_workers_per_node, None) if worker.device == "cpu" else None
    dram_bytes = memory.host.get("experts", 0)
    may_bind = config.bind_numa and worker.device == "cpu"
    return Resources(worker.role, worker.device, memory.reserved_bytes, dram_bytes, max_per_node, group, may_bind)


def _fit_experts(
    config: Config, wanted: Mapping[str, Resources], nodes: Sequence[Node]
) -> dict[str, tuple[Resources, Node]]:
    """Assign nodes. On a node that is too small, all automatic budgets for experts shrink by the same factor."""
    budgets = {"attention.kv_cache": config.attention.kv_cache, "experts.dram": config.experts.dram}
    given_budgets = "".join(f" ({key} is {format_size(size)})" for key, size in budgets.items() if size != "auto")
    try:
        node_of = assign_nodes(wanted, nodes, given_budgets, most_groups(config))
    except ConfigError:
        if config.experts.dram != "auto":
            raise
        without_experts = {name: replace(own, dram_bytes=0) for name, own in wanted.items()}
        node_of = assign_nodes(without_experts, nodes, given_budgets, most_groups(config))
    assigned = {}
    for name, own in wanted.items():
        node = node_of[name]
        on_node = [wanted[other] for other in wanted if node_of[other] is node]
        free_bytes = node.memory_bytes - sum(other.reserved_bytes for other in on_node)
        all_bytes = sum(other.dram_bytes for other in on_node)
        budget_bytes = footprint.dram_budget(all_bytes, free_bytes) if config.experts.dram == "auto" else all_bytes
        assigned[name] = replace(own, dram_bytes=own.dram_bytes * budget_bytes // max(all_bytes, 1)), node
    return assigned


def _kv_cache_bytes(config: Config, spec: ModelSpec, worker: FootprintSettings, spare_bytes: int) -> int:
    """On a GPU, the automatic size is only an upper limit. The worker lowers it to what its GPU has left."""
    auto_bytes = footprint.largest_kv_budget(spec, worker)
    if worker.device == "cpu":
        bounds = config.autoscale.attention
        max_workers = (bounds.max if config.autoscale.enabled else worker.pool_workers) + bounds.standby
        if prefill := config.prefill.workers:
            max_workers += config.autoscale.prefill.max if config.autoscale.enabled else prefill
        workers = (worker.pool_workers + prefill) * count_groups(config)
        auto_bytes = min(auto_bytes, footprint.cpu_kv_budget(spare_bytes, workers, max_workers * most_groups(config)))
    kv_bytes = or_auto(config.attention.kv_cache, auto_bytes)
    block_bytes = footprint.sequence_kv_bytes(spec, worker.weights.dtype, 1)
    if kv_bytes < block_bytes:
        raise ConfigError(
            f"attention.kv_cache is {format_size(kv_bytes)}, less than one block with any recurrent states"
            f" ({format_size(block_bytes)})"
        )
    return kv_bytes
