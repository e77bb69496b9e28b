import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moesaic.workers.experts.store.eviction import SlotTable, update_scores

LAYERS, EXPERTS = 4, 8


def use(slots, scores, layer, shares):
    """One call. Returns its hits."""
    update_scores(scores, layer, 1 if shares.max() == 1 else 512, shares)
    keys = [(layer, expert) for expert in shares.nonzero()[0].tolist()]
    missing = [key for key in keys if key not in slots]
    for key in missing:
        slots.claim(key)
        slots.unpin(key)
    return len(keys) - len(missing)


@given(st.integers(1, 6), st.lists(st.tuples(st.integers(0, LAYERS - 1), st.integers(0, EXPERTS - 1), st.booleans())))
def test_a_pinned_expert_keeps_its_slot_and_no_slot_has_two(count, uses):
    scores, pinned, known = np.zeros((LAYERS, EXPERTS)), {}, set()
    slots = SlotTable(count, scores)
    for *key, keep in uses:
        known.add(key := tuple(key))
        update_scores(scores, key[0], 1, np.eye(EXPERTS)[key[1]])
        if key in pinned:
            slots.unpin(key)
            del pinned[key]
        elif key in slots or slots.can_claim():
            pinned[key] = slots.pin(key) if key in slots else slots.claim(key)
            if not keep:
                slots.unpin(key)
                del pinned[key]
        held = [slots.slot_of[key] for key in known if key in slots]
        assert len(set(held)) == len(held) == len(slots.slot_of) <= count
        assert {key: slots.slot_of[key] for key in pinned} == pinned
        assert slots.can_claim() == (len(pinned) < count)


def test_a_cycle_longer_than_the_tier_still_hits():
    scores = np.zeros((LAYERS, EXPERTS))
    slots, shares = SlotTable(6, scores), np.array([1.0, 1, 0, 0, 0, 0, 0, 0])
    hits = [use(slots, scores, layer, shares) for _ in range(20) for layer in range(LAYERS)]
    assert sum(hits[-LAYERS:]) >= 4  # evicting the least recently used would give none


def test_a_prefill_streams_past_what_decoding_needs():
    scores = np.zeros((LAYERS, EXPERTS))
    slots = SlotTable(LAYERS + 1, scores)
    decode = np.eye(EXPERTS)[3]
    prefill = np.full(EXPERTS, 1 / EXPERTS)
    for shares in [decode] * 20 + [prefill] * 3:
        for layer in range(LAYERS):
            use(slots, scores, layer, shares)
    assert all((layer, 3) in slots for layer in range(LAYERS))
