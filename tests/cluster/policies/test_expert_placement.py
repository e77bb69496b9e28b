import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from moesaic.cluster.policies.expert_placement import even_loads, imbalance, place_experts


def workers(count, nodes=1):
    return {f"w{index}": f"n{index % nodes}" for index in range(count)}


def copies_of(placement):
    return {
        (layer, e, name) for layer, own in enumerate(placement.holders) for e, names in enumerate(own) for name in names
    }


def skewed(layers, experts, seed=0):
    rng = random.Random(seed)
    return [[rng.lognormvariate(0, 0.8) for _ in range(experts)] for _ in range(layers)]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3), st.integers(1, 5), st.integers(1, 24))
def test_shares_stay_even_through_a_resize(before, after, copies, layers, experts):
    loads, placement = even_loads(layers, experts), None
    for names in (workers(before), workers(after)):
        placement = place_experts(names, loads, copies, placement)
        assert {len(set(own)) for layer in placement.holders for own in layer} == {min(copies, len(names))}
        for chosen in [range(layers), *([layer] for layer in range(layers))]:
            counts = [sum(layer in chosen for layer, _ in placement.held_by(name)) for name in names]
            assert max(counts) - min(counts) <= 1
    assert copies_of(place_experts(names, loads, copies, placement)) == copies_of(placement)
    assert placement.version == 2


@given(st.integers(2, 8), st.integers(2, 4), st.integers(0, 9))
def test_copies_are_on_different_nodes(count, nodes, seed):
    names = workers(count, nodes)
    placement = place_experts(names, skewed(2, 16, seed), 2, place_experts(workers(count), even_loads(2, 16), 2))
    assert all(len({names[name] for name in own}) >= 2 for layer in placement.holders for own in layer)


def test_a_resize_moves_only_what_it_must():
    loads = even_loads(6, 32)
    three = place_experts(workers(3), loads)
    four = place_experts(workers(4), loads, current=three)
    assert {name for _, _, name in copies_of(four) - copies_of(three)} == {"w3"}
    back = place_experts(workers(3), loads, current=four)
    assert {name for _, _, name in copies_of(four) - copies_of(back)} == {"w3"}


def test_measured_load_is_evened_out_by_a_few_moves():
    loads, first = skewed(8, 32), place_experts(workers(4), even_loads(8, 32))
    second = place_experts(workers(4), loads, current=first)
    assert imbalance(second, loads) < 1.06 < 1.25 < imbalance(first, loads)
    assert len(copies_of(second) - copies_of(first)) < 8 * 32 / 4


def test_a_hot_expert_is_copied_and_its_callers_spread_until_it_cools():
    loads, names = [[40.0] + [1.0] * 15], workers(4)
    placement = place_experts(names, loads)
    assert {placement.routes(list(names), turn=turn)[0][0] for turn in range(4)} == set(names)
    assert imbalance(placement, loads) < 1.1
    assert len(copies_of(place_experts(names, even_loads(1, 16), current=placement))) == 16


def test_a_caller_prefers_its_own_node_then_any_copy_then_anyone():
    placement = place_experts(workers(4, nodes=2), even_loads(1, 8), 2)
    assert set(placement.routes(list(workers(4)), near={"w1", "w3"})[0]) == {"w1", "w3"}
    routes = placement.routes(["w0", "w1", "w2"], near={"w1", "w3"})[0]
    assert all(name in own and name != "w3" for name, own in zip(routes, placement.holders[0], strict=True))
    assert Counter(placement.routes(["x", "y"])[0]) == {"x": 4, "y": 4}
