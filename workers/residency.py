"""Which layers' dense weights stay in memory under a budget, and which stream through a ring of slots."""

from functools import lru_cache
from typing import NamedTuple

# For the layer that computes, the one before it, which another micro-batch may still be in, and the one that loads.
RING_SLOTS = 3


class Residency(NamedTuple):
    """A choice of the layers that stream."""

    streamed_bytes: int
    taken_bytes: int  # by the other layers and the ring
    streamed: tuple[int, ...] = ()


def least_bytes(layer_bytes: tuple[int, ...]) -> int:
    """The smallest budget in which layers of these sizes can run."""
    return min(_keeping(layer_bytes, slot_bytes, 0).taken_bytes for slot_bytes in {0, *layer_bytes})


@lru_cache(maxsize=1024)
def choose_residency(layer_bytes: tuple[int, ...], budget_bytes: int) -> Residency:
    """The choice that streams the fewest bytes. A budget that is too small gets the one that takes least."""
    budget_bytes = max(budget_bytes, least_bytes(layer_bytes))
    choices = (_keeping(layer_bytes, size, kept) for size in {0, *layer_bytes} for kept in range(len(layer_bytes)))
    return min(choice for choice in choices if choice.taken_bytes <= budget_bytes)


def _keeping(layer_bytes: tuple[int, ...], slot_bytes: int, count: int) -> Residency:
    """Keep the layers that exceed a slot, and `count` of the others, spread evenly so that loading never pauses."""
    small = [layer for layer, size in enumerate(layer_bytes) if 0 < size <= slot_bytes]
    kept = {place * len(small) // count for place in range(count)}
    streamed = tuple(layer for place, layer in enumerate(small) if place not in kept)
    streamed_bytes = sum(layer_bytes[layer] for layer in streamed)
    ring_bytes = min(RING_SLOTS, len(streamed)) * slot_bytes
    return Residency(streamed_bytes, sum(layer_bytes) - streamed_bytes + ring_bytes, streamed)
