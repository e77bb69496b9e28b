"""How many CPU workers a machine with several NUMA nodes gets, and which of those each is bound to.

A pool divides a machine's NUMA nodes among its workers there. The pools take turns, so each divides all of them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.node_assignment import Node, Resources
from moesaic.cluster.layout.pool_sizes import count_groups, size_pools, with_sizes
from moesaic.protos.contracts.roles import Role


def numa_width(numa_nodes: int, workers: int) -> int:
    """How many NUMA nodes each worker gets. If they cannot have equal parts, nor one each, all span the machine."""
    if workers >= numa_nodes:
        return 1
    return numa_nodes if numa_nodes % workers else numa_nodes // workers


def larger_pools(config: Config, nodes: Sequence[Node], experts: int) -> Iterator[Config]:
    """Yield the config with a worker for each NUMA node in the pool that holds the experts, and then with fewer.

    Threads and budgets count for each worker, so a pool for which the user has set those keeps its usual size.
    """
    nodes = [node for node in nodes if node.cpus]
    pool = size_pools(config, sum(node.gpus for node in nodes)).with_experts
    section = getattr(config, pool.role.key)
    is_free = section.workers == section.threads == config.experts.dram == "auto"
    if not (is_free and config.bind_numa and pool.device == "cpu" and any(node.numa for node in nodes)):
        return
    most = sum(node.numa_count for node in nodes) // count_groups(config)
    for workers in (count for count in range(most, pool.workers, -1) if not most % count):
        if pool.role is Role.ATTENTION:
            yield with_sizes(config, workers, config.experts.workers)
        elif workers <= experts:
            yield with_sizes(config, config.attention.workers, workers)


def bind(
    config: Config, need: Resources, node: Node, workers: int, pool: Sequence[Resources], everyone: Sequence[Resources]
) -> Resources:
    """Return `need` with the NUMA nodes that are least used by its `pool`, and then by `everyone` on the node.

    `workers` is how many the pool should have on the node.
    """
    if not (need.may_bind and node.numa):
        return replace(need, numa=())
    # Running workers stay where they are, so a new one is no wider than they, and fills a gap between them.
    width = min([numa_width(len(node.numa), workers), *(len(own.numa) for own in pool if own.numa)])
    blocks = [node.numa[first : first + width] for first in range(0, len(node.numa), width)]
    threads = or_auto(getattr(config, need.role.key).threads, 1)
    if any(sum(len(own.cpus) for own in block) < threads for block in blocks):
        return replace(need, numa=node.numa)
    candidates = [replace(need, numa=block) for block in blocks]
    return min(candidates, key=lambda own: (_load(own, pool), _load(own, everyone), -_memory_bytes(own)))


def count_sharers(need: Resources, node: Node, workers: int, pool: Sequence[Resources]) -> int:
    """How many of its `pool` on the node, which includes it, divide a worker's cores.

    Of those that are bound, only the `workers` that should be in service count: one on standby takes no cores.
    """
    if not need.numa:
        return len(pool)
    overlapping = [own for own in pool if set(own.numa) & set(need.numa)]
    return min(len(overlapping), math.ceil(workers * len(need.numa) / len(node.numa)))


def fits_its_numa_nodes(need: Resources) -> bool:
    return not need.numa or need.memory_bytes <= _memory_bytes(need)


def _load(need: Resources, workers: Sequence[Resources]) -> float:
    """How many of the workers are on its NUMA nodes. One that is only partly there counts in part."""
    return math.fsum(len(set(own.numa) & set(need.numa)) / len(own.numa) for own in workers if own.numa)


def _memory_bytes(need: Resources) -> int:
    return sum(own.memory_bytes for own in need.numa)
