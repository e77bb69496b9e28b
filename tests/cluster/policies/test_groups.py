import itertools
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesaic.cluster.policies.autoscaler import AttentionScaler, Decision, Traffic
from moesaic.cluster.policies.groups import Need, TotalBounds, best_first, router_share, size_groups, total_bounds

TICK_S = 0.5
BOUNDS = st.lists(st.integers(1, 8), min_size=3, max_size=3).map(sorted).map(lambda s: TotalBounds(s[1], s[0], s[2]))
TOTALS = st.builds(Decision, st.integers(1, 80), st.just("why"))
NEEDS = st.lists(st.builds(Need, BOUNDS, TOTALS, st.just(8)), min_size=1, max_size=2)  # with every worker in service


def apply(needs, groups, serving=None):
    """Returns the number of groups and the pools' sizes, after setting them."""
    count, sizes = size_groups(needs, groups, serving or groups.wanted)
    groups.wanted = count.workers
    for need, size in zip(needs, sizes, strict=True):
        need.pool.wanted = size.workers
    return count.workers, *(size.workers for size in sizes)


@given(NEEDS, BOUNDS)
def test_the_result_is_within_bounds_and_carries_the_load_unless_it_is_at_the_maximum(needs, groups):
    apply(needs, groups)
    assert groups.min <= groups.wanted <= groups.max
    for pool, total, _ in needs:
        assert pool.min <= pool.wanted <= pool.max
        assert pool.wanted * groups.wanted >= min(total.workers, pool.max * groups.max)


@given(NEEDS, BOUNDS)
def test_a_group_is_added_only_for_a_full_pool_and_removed_only_if_no_pool_must_grow(needs, groups):
    before, *sizes = groups.wanted, *(need.pool.wanted for need in needs)
    apply(needs, groups)
    if groups.wanted > before:
        assert any(
            pool.wanted == pool.max and total.workers > pool.max * (groups.wanted - 1) for pool, total, _ in needs
        )
    elif groups.wanted < before:
        assert all(need.pool.wanted <= size for need, size in zip(needs, sizes, strict=True))
    elif before > groups.min:
        assert any(need.total.workers > size * (before - 1) for need, size in zip(needs, sizes, strict=True))


@given(NEEDS, BOUNDS)
def test_the_same_load_never_undoes_a_change(needs, groups):
    steps = [(groups.wanted, *(need.pool.wanted for need in needs)), *(apply(needs, groups) for _ in range(4))]
    assert steps[-1] == steps[-2]
    for sizes in map(list, zip(*steps, strict=True)):
        assert sizes in (sorted(sizes), sorted(sizes, reverse=True))


@pytest.mark.parametrize(("ready", "expected"), [(1, 3), (2, 2)])
def test_a_group_stays_until_the_workers_that_make_it_needless_are_in_service(ready, expected):
    assert apply([Need(TotalBounds(2, 1, 2), Decision(4, "why"), ready)], TotalBounds(3, 1, 3)) == (expected, 2)


@given(NEEDS, BOUNDS, st.integers(1, 8))
def test_a_pool_shrinks_only_as_far_as_the_groups_that_serve_can_carry(needs, groups, serving):
    sizes = [need.pool.wanted for need in needs]
    apply(needs, groups, serving)
    for (pool, total, _), size in zip(needs, sizes, strict=True):
        assert pool.wanted >= size or pool.wanted * serving >= total.workers


@given(BOUNDS, st.integers(0, 20))
def test_a_lone_group_gets_what_the_pools_own_policy_decides(pool, workers):
    decision = Decision(min(max(workers, pool.min), pool.max), "why")
    assert size_groups([Need(pool, decision, 1)], TotalBounds(1, 1, 1), serving=1) == (Decision(1, "why"), [decision])


def changes_under(qps_at, seconds, seed):
    """The sizes that the real attention policy leads to, for Poisson arrivals at workers that take 50 QPS."""
    rng, scaler = np.random.default_rng(seed), AttentionScaler(50, 2, 60)
    pool, groups = TotalBounds(2, 1, 2), TotalBounds(1, 1, 4)
    offered, sizes = 0, [(1, 2)]
    for now_s in np.arange(TICK_S, seconds, TICK_S):
        offered += rng.poisson(qps_at(now_s) * TICK_S)
        traffic = Traffic(offered, offered, 0, 0, pool.wanted * groups.wanted)
        total = scaler.decide(now_s, traffic, total_bounds(pool, groups))
        sizes.append(apply([Need(pool, total, pool.wanted)], groups))
    return [size for size, _ in itertools.groupby(sizes)][1:]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("qps", [100, 200])
def test_load_that_wobbles_around_a_groups_capacity_causes_no_flapping(seed, qps):
    changes = changes_under(lambda now_s: qps * (1 + 0.15 * math.sin(now_s / 7)), 900, seed)
    assert changes == sorted(changes)


def test_a_load_that_falls_slowly_ends_in_one_small_group():
    changes = changes_under(lambda now_s: max(380 - now_s / 2, 10), 900, seed=0)
    assert changes[-5:] == [(4, 2), (3, 2), (2, 2), (1, 2), (1, 1)]


def test_groups_that_can_serve_stay_and_then_those_with_work_and_then_the_oldest():
    states = [(False, False), (True, True), (True, False), (True, False)]
    groups = [SimpleNamespace(number=n, can_serve=can, is_draining=drains) for n, (can, drains) in enumerate(states)]
    assert [group.number for group in best_first(groups)] == [2, 3, 1, 0]


@given(st.integers(1, 256), st.integers(1, 64), st.integers(1, 100))
def test_routers_share_out_the_groups_evenly_and_only_in_a_large_cluster(routers, groups, group_workers):
    shares = [router_share(router, routers, groups, group_workers) for router in range(routers)]
    users = Counter(itertools.chain(*shares))
    assert users.keys() == set(range(groups))
    assert max(users.values()) - min(users.values()) <= 1
    assert min(users.values()) >= min(routers, 8)
    assert all(len(set(share)) == len(share) >= min(groups, 2) for share in shares)
    if routers <= 8 or groups * group_workers <= 64:
        assert all(len(share) == groups for share in shares)
