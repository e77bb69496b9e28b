"""The choice of the layers that stream."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from moesaic.workers.residency import RING_SLOTS, choose_residency, least_bytes

LAYERS = st.lists(st.sampled_from([0, 3, 4, 10, 25]), min_size=1, max_size=24).map(tuple)


@given(LAYERS, st.integers(0, 300))
def test_a_choice_keeps_to_its_budget_and_more_memory_never_streams_more(sizes, more_bytes):
    budget_bytes = least_bytes(sizes) + more_bytes
    chosen = choose_residency(sizes, budget_bytes)
    streamed = [sizes[layer] for layer in chosen.streamed]
    ring_bytes = min(RING_SLOTS, len(streamed)) * max(streamed, default=0)
    assert sum(sizes) - sum(streamed) + ring_bytes <= chosen.taken_bytes <= budget_bytes
    assert chosen.streamed_bytes == sum(streamed) <= choose_residency(sizes, budget_bytes - 1).streamed_bytes
    assert bool(streamed) == (budget_bytes < sum(sizes))


def test_the_layers_that_stay_are_spread_evenly():
    streamed = choose_residency((10,) * 24, 10 * (6 + RING_SLOTS)).streamed
    kept = [layer for layer in range(24) if layer not in streamed]
    assert [later - earlier for earlier, later in pairwise([*kept, 24])] == [4] * 6


def test_one_large_layer_stays_so_that_the_slots_can_be_small():
    sizes = (25, *(4,) * 20)
    assert least_bytes(sizes) == 25 + 4 * RING_SLOTS
    assert choose_residency(sizes, 0).streamed == tuple(range(1, 21))
