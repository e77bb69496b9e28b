"""Fitting a cluster's first workers on its nodes, and dividing each node's memory between experts and KV caches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources, assign_nodes
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import ConfigError
from moesaic.workers.footprint import (
    FootprintSettings,
    cpu_kv_budget,
    dram_budget,
    footprint,
    kv_block_bytes,
    largest_kv_budget,
    min_expert_budget,
)
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.weight_sizes import WeightSizes


class Assignment(NamedTuple):
    """Each first worker's node and resources, by its id."""

    nodes: dict[str, Node]
    resources: dict[str, Resources]
    kv_cache_bytes: int  # of each attention worker


def check_expert_budgets(config: Config, weights: WeightSizes) -> None:
    """This is a rough check before anything starts. A worker knows its kernels' exact sizes, and checks again."""
    for tier, budget in (("dram", config.experts.dram), ("hbm", config.experts.hbm)):
        min_bytes = min_expert_budget(tier, weights)
        if budget != "auto" and budget < min_bytes:
            raise ConfigError(
                f"experts.{tier} is {format_size(budget)}, and running one expert at a time takes"
                f" {format_size(min_bytes)}"
            )


def fit_workers(
    config: Config, spec: ModelSpec, workers: Mapping[str, FootprintSettings], nodes: Sequence[Node]
) -> Assignment:
    """Assign nodes, and choose the automatic budgets. Experts get memory first, and KV caches part of the rest."""
    node_of, dram_bytes = _fit_experts(config, spec, workers, nodes)
    workers = {name: replace(worker, dram_bytes=dram_bytes[name]) for name, worker in workers.items()}

    packer = NodePacker(nodes)
    for name, worker in workers.items():
        packer.add(_resources(config, spec, worker), node_of[name])
    attention = {name: worker for name, worker in workers.items() if worker.role == Role.ATTENTION}
    spare_bytes = min(
        packer.free_bytes(node_of[name]) // packer.count(node_of[name], Role.ATTENTION) for name in attention
    )
    kv_bytes = _kv_cache_bytes(config, spec, next(iter(attention.values())), spare_bytes)

    resources = {
        name: _resources(config, spec, replace(worker, kv_cache_bytes=kv_bytes)) for name, worker in workers.items()
    }
    return Assignment(node_of, resources, kv_bytes)


def _resources(config: Config, spec: ModelSpec, worker: FootprintSettings) -> Resources:
    memory = footprint(spec, worker)
    max_per_node = or_auto(config.cpu_workers_per_node, None) if worker.device == "cpu" else None
    return Resources(worker.role, worker.device, memory.reserved_bytes, memory.dram_experts, max_per_node)


def _fit_experts(
    config: Config, spec: ModelSpec, workers: Mapping[str, FootprintSettings], nodes: Sequence[Node]
) -> tuple[dict[str, Node], dict[str, int]]:
    """Each worker's node, and its DRAM for experts. Automatic budgets on a node that is too small shrink alike."""
    wanted = {name: _resources(config, spec, worker) for name, worker in workers.items()}
    budgets = {"attention.kv_cache": config.attention.kv_cache, "experts.dram": config.experts.dram}
    given_budgets = "".join(f" ({key} is {format_size(size)})" for key, size in budgets.items() if size != "auto")
    if config.experts.dram != "auto":
        return assign_nodes(wanted, nodes, given_budgets), {name: own.dram_bytes for name, own in wanted.items()}
    try:
        node_of = assign_nodes(wanted, nodes, given_budgets)
    except ConfigError:
        without_experts = {name: replace(resources, dram_bytes=0) for name, resources in wanted.items()}
        node_of = assign_nodes(without_experts, nodes, given_budgets)

    dram_bytes = {}
    for name, node in node_of.items():
        on_node = [wanted[other] for other in wanted if node_of[other] is node]
        free_bytes = node.memory_bytes - sum(resources.reserved_bytes for resources in on_node)
        all_bytes = sum(resources.dram_bytes for resources in on_node)
        dram_bytes[name] = wanted[name].dram_bytes * dram_budget(all_bytes, free_bytes) // max(all_bytes, 1)
    return node_of, dram_bytes


def _kv_cache_bytes(config: Config, spec: ModelSpec, worker: FootprintSettings, spare_bytes: int) -> int:
    """On a GPU, the automatic size is only an upper limit. The worker lowers it to what its GPU has left."""
    auto_bytes = largest_kv_budget(spec, worker)
    if worker.device == "cpu":
        bounds = config.autoscale.attention
        max_workers = max(bounds.max, worker.pool_workers) if config.autoscale.enabled else worker.pool_workers
        auto_bytes = min(auto_bytes, cpu_kv_budget(spare_bytes, worker.pool_workers, max_workers + bounds.standby))
    kv_bytes = or_auto(config.attention.kv_cache, auto_bytes)
    block_bytes = kv_block_bytes(spec, worker.weights.dtype)
    if kv_bytes < block_bytes:
        raise ConfigError(
            f"attention.kv_cache is {format_size(kv_bytes)}, less than one block ({format_size(block_bytes)})"
        )
    return kv_bytes
