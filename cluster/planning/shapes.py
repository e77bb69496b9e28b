"""The groups that a search tries: their pools' sizes, their number, and how they lie on the nodes.

Whatever is tried on some hardware is also tried on more nodes or GPUs. That is why more never gives less.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.dense_models import config_for
from moesaic.cluster.layout.pool_sizes import Pools, count_groups, size_pools
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.protos.contracts.settings import MAX_GROUPS, MAX_WORKERS
from moesaic.protos.errors import ConfigError

_ATTENTION_WORKERS = (*range(1, 17), 20, 24, 32, 48, 64)
_EXPERT_WORKERS = (0, *_ATTENTION_WORKERS, 96, 128, 192, 256)
_ENOUGH_GPUS = 2 * MAX_WORKERS * MAX_GROUPS  # a shape's placements check the real number
_SHORT_STEP_TOKENS = 1024  # a shorter step needs smaller link buffers, which can let the experts fit in HBM


@dataclass(frozen=True)
class Shape:
    """One group's pools, and how many such groups the config allows."""

    config: Config  # with these pools' sizes and devices
    pools: Pools
    groups: range
    # Only the smallest CPU pools do, and those with a worker for each NUMA node. More on the same cores gain nothing.
    may_share_cores: bool
    is_one_pool: bool  # a "group" is one colocated worker, and the plan joins them all into a single pool
    numa_nodes: int  # in a node, if workers are bound to them, and otherwise 1

    def placements(self, nodes: int, gpus: int) -> dict[Fraction, int]:
        """For each number of groups on a node that the hardware allows, the most groups that it then holds."""
        group_gpus = sum(pool.gpus for pool in self.pools)
        cpu_workers = sum(pool.workers for pool in self.pools) - group_gpus
        if self.groups.start * group_gpus > nodes * gpus:
            return {}
        spans = range(1 if self.may_share_cores else max(cpu_workers, 1), cpu_workers + 1)
        densities = {Fraction(1, span) for span in spans if group_gpus <= span * gpus}
        for used_gpus in range(1, gpus + 1) if group_gpus else ():
            if self.may_share_cores or used_gpus * cpu_workers <= group_gpus:
                densities.add(Fraction(used_gpus, group_gpus))
        if not group_gpus and self.groups.start > 1:
            densities |= {Fraction(count) for count in range(2, self.groups.start + 1)}
        most = {density: min(math.floor(nodes * density), self.groups[-1]) for density in sorted(densities)}
        for count in range(2, self.numa_nodes + 1) if not group_gpus and self.may_share_cores else ():
            if not self.numa_nodes % count:  # the groups divide the NUMA nodes evenly, on every node that has any
                most.setdefault(Fraction(count), min(nodes, self.groups[-1] // count) * count)
        return {density: groups for density, groups in most.items() if groups in self.groups}


def list_shapes(config: Config, sizes: ModelSizes, has_gpus: bool, numa_nodes: int = 1) -> list[Shape]:
    """Raises `ConfigError` if the config contradicts itself."""
    config = config_for(config, sizes.spec)
    step_sizes = [config.attention.max_batch_tokens]
    if has_gpus and step_sizes == ["auto"]:
        step_sizes.append(_SHORT_STEP_TOKENS)
    device = or_auto(config.attention.device, "cuda" if has_gpus else "cpu")
    numa_nodes = numa_nodes if config.bind_numa else 1
    shapes = []
    refusals = []
    for own, tokens in itertools.product(_pool_sizes(config, sizes, device), step_sizes):
        attention = {"workers": own.attention, "device": device, "max_batch_tokens": tokens}
        sections = {
            "attention": config.attention.model_copy(update=attention),
            "experts": config.experts.model_copy(update={"workers": own.experts, "device": own.expert_device}),
        }
        candidate = config.model_copy(update=sections)
        try:
            pools = size_pools(candidate, _ENOUGH_GPUS if has_gpus else 0)
        except ConfigError as error:
            refusals.append(error)
            continue
        on_cpus = [pool for pool in pools if pool.device == "cpu"]
        larger = [pool for pool in on_cpus if pool.workers > _fewest_workers(config, pool.role.key)]
        fills_numa_nodes = numa_nodes > 1 and larger == [pools.experts] and not pools.experts.workers % numa_nodes
        shapes.append(Shape(candidate, pools, own.groups, not larger or fills_numa_nodes, own.is_one_pool, numa_nodes))
    if not shapes:
        raise refusals[-1]
    return shapes


class _Sizes(NamedTuple):
    attention: int
    experts: int
    expert_device: str
    groups: range
    is_one_pool: bool = False


def _pool_sizes(config: Config, sizes: ModelSizes, attention_device: str) -> Iterator[_Sizes]:
    groups = _group_counts(config)
    device = or_auto(config.experts.device, attention_device)
    attention_counts = _worker_counts(config, "attention", _ATTENTION_WORKERS)
    useful = tuple(count for count in _EXPERT_WORKERS if count <= sizes.spec.experts * config.experts.copies)
    is_pool_free = config.attention.workers == "auto" and attention_counts[0] == groups.start == 1
    for experts in _worker_counts(config, "experts", useful):
        if experts or not is_pool_free:
            yield from (_Sizes(attention, experts, device, groups) for attention in attention_counts)
        else:
            most = _most_workers(config, "attention")
            yield _Sizes(1, 0, device, range(1, most + 1), is_one_pool=True)
            yield _Sizes(most, 0, device, groups)
    if device == "cuda" and config.experts.device == "auto" and config.experts.workers not in ("auto", 0):
        # As in `serve`, the expert workers that the user has asked for can go on CPUs if GPUs are short.
        yield _Sizes(attention_counts[0], or_auto(config.experts.workers, 0), "cpu", groups[:1])


def _group_counts(config: Config) -> range:
    least = count_groups(config)
    if "groups" in config.model_fields_set:
        return range(least, least + 1)
    most = or_auto(config.autoscale.groups.max, MAX_GROUPS) if config.autoscale.enabled else MAX_GROUPS
    return range(least, most + 1)


def _worker_counts(config: Config, section: str, usual: tuple[int, ...]) -> list[int]:
    given = getattr(config, section).workers
    if given != "auto":
        return [given]
    least = _fewest_workers(config, section)
    most = max(_most_workers(config, section), least)
    bounds = {least, most} if config.autoscale.enabled else {least}
    return sorted(bounds | {count for count in usual if not count or least <= count <= most})


def _fewest_workers(config: Config, section: str) -> int:
    """Of a pool that has any."""
    least = or_auto(getattr(config.autoscale, section).min, 1) if config.autoscale.enabled else 1
    copies = config.experts.copies if section == "experts" else 1
    return int(or_auto(getattr(config, section).workers, max(least, copies)))


def _most_workers(config: Config, section: str) -> int:
    return min(getattr(config.autoscale, section).max, MAX_WORKERS) if config.autoscale.enabled else MAX_WORKERS
