"""How many groups there should be, how large their pools are, which groups stay, and which each router uses.

The autoscaler decides how many workers of each kind all groups need together. Those totals change only for good reason,
so what is derived from them here does not flap either.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from moesaic.cluster.policies.autoscaler import Bounds, Decision

_WORKERS_PER_ROUTER = 64  # attention workers that a router hears from at little cost
_ROUTERS_PER_GROUP = 8  # at least, so that one router more or less changes a group's load little


@dataclass
class TotalBounds:
    """A pool's size and limits, summed over the groups."""

    wanted: int
    min: int
    max: int


class Need(NamedTuple):
    """One group's pool, and the workers that such pools need in all groups together."""

    pool: Bounds
    total: Decision
    ready: int  # the fewest workers that such a pool has in service, in the groups that serve


class _Group(Protocol):
    @property
    def can_serve(self) -> bool: ...
    @property
    def is_draining(self) -> bool: ...


Group = TypeVar("Group", bound=_Group)


def total_bounds(pool: Bounds, groups: Bounds) -> TotalBounds:
    return TotalBounds(pool.wanted * groups.wanted, pool.min * groups.min, pool.max * groups.max)


def size_groups(needs: Sequence[Need], groups: Bounds, serving: int) -> tuple[Decision, list[Decision]]:
    """Return the number of groups, and the size of each pool in one group. `serving` counts those that serve now.

    Pools grow first, and a group is added when one of them would pass its maximum. On the way down, groups go first:
    one is removed when the others can carry the load with the workers that they have in service.
    """
    present = _within(groups.wanted, groups)
    at_maximum = _most_groups(needs, [need.pool.max for need in needs])
    as_they_are = _most_groups(needs, [max(min(need.pool.wanted, need.pool.max, need.ready), 1) for need in needs])
    if at_maximum.workers > present:
        decision = at_maximum
    else:
        decision = as_they_are._replace(workers=min(as_they_are.workers, present))
    count = _within(decision.workers, groups)
    # A pool stays large enough for one group fewer. Otherwise, many small groups could stay where one would do.
    fewer = min(_within(count - 1, groups), max(serving, 1))
    sizes = []
    for pool, total, _ in needs:
        if count > present and total.workers > (count - 1) * pool.max:
            size = pool.max
        elif total.workers > count * pool.wanted:
            size = math.ceil(total.workers / count)
        else:
            size = min(math.ceil(total.workers / fewer), pool.wanted)
        sizes.append(Decision(_within(size, pool), total.reason))
    return Decision(count, decision.reason), sizes


def best_first(groups: Sequence[Group]) -> list[Group]:
    """Sort groups, given oldest first, by which should stay: those that can serve, and then those with work."""
    return sorted(groups, key=lambda group: (not group.can_serve, group.is_draining))


def router_share(router: int, routers: int, groups: int, group_workers: int) -> list[int]:
    """Return the indices of the groups that one router sends requests to. In all but large clusters, those are all.

    An attention worker reports each step to each of its routers. If every router used every worker, those reports alone
    would fill all routers at some size, however many there were. A share has at least two groups, in case one fails.
    """
    count = max(_WORKERS_PER_ROUTER // group_workers, math.ceil(_ROUTERS_PER_GROUP * groups / routers), 2)
    if count >= groups:
        return list(range(groups))
    first = router * groups // routers
    return sorted((first + offset) % groups for offset in range(count))


def _most_groups(needs: Sequence[Need], sizes: Sequence[int]) -> Decision:
    """How many groups it takes with pools of these sizes, and the reason of the pool that takes the most."""
    counts = [
        Decision(math.ceil(need.total.workers / size), need.total.reason)
        for need, size in zip(needs, sizes, strict=True)
    ]
    return max(counts, key=lambda count: count.workers)


def _within(size: int, bounds: Bounds) -> int:
    return min(max(size, bounds.min), bounds.max)
