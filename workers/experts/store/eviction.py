"""Choosing which expert a full tier evicts.

Layers are visited in a cycle, which is the worst case for evicting the least recently used. So the least popular
expert is evicted instead. An unpopular expert then replaces the previous unpopular one, and the popular ones stay.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

ExpertKey: TypeAlias = tuple[int, int]  # layer, expert
Scores: TypeAlias = NDArray[np.float64]  # each expert's popularity, as [layers, experts]

_DECAY = 0.97  # of a score, for each token
_MAX_TOKENS = 8  # a call counts as at most this many, so that a long prefill does not replace all earlier scores
_CYCLE_DISCOUNT = 0.5  # an expert is worth less the longer it takes until its layer runs again


def update_scores(scores: Scores, layer: int, tokens: int, fractions: NDArray[np.float64]) -> None:
    """Count one call. `fractions` gives, for each expert, the fraction of the call's tokens that use it."""
    weight = min(tokens, _MAX_TOKENS)
    scores[layer] = scores[layer] * _DECAY**weight + fractions * weight


def most_popular_first(keys: Iterable[ExpertKey], scores: Scores) -> list[ExpertKey]:
    """Among experts with equal scores, the layers take turns."""
    return sorted(keys, key=lambda key: (-scores[key], key[1], key[0]))


class SlotTable:
    """Which expert is in each of some slots. A pinned expert is being read or written, and is never evicted."""

    def __init__(self, count: int, scores: Scores) -> None:
        self.slot_of: dict[ExpertKey, int] = {}
        self._scores = scores
        self._empty = dict.fromkeys(reversed(range(count)))  # the last is taken first
        self._pins: dict[int, int] = {}  # by slot
        self._layers = np.zeros(count, np.intp)  # of each slot's expert
        self._places = np.zeros(count, np.intp)  # of its score, in the flattened scores
        cycle = np.arange(len(scores))
        waits = (cycle - cycle[:, None] - 1) % len(cycle) / len(cycle)  # from one layer to another, in cycles
        self._discounts = list(1 + _CYCLE_DISCOUNT * waits)

    def __contains__(self, key: ExpertKey) -> bool:
        return key in self.slot_of

    def can_claim(self) -> bool:
        return len(self._pins) < len(self._places)

    def claim(self, key: ExpertKey) -> int:
        """Give a pinned slot to an expert that has none. If no slot is empty, evict the expert that is worth least."""
        if self._empty:
            slot, _ = self._empty.popitem()
        else:
            worth = self._scores.take(self._places) / self._discounts[key[0]].take(self._layers)
            worth.put(list(self._pins), np.inf)
            slot = int(worth.argmin())
            del self.slot_of[divmod(int(self._places[slot]), self._scores.shape[1])]
        self.assign(key, slot)
        return self.pin(key)

    def assign(self, key: ExpertKey, slot: int) -> None:
        """Record that an empty slot holds this expert."""
        self._empty.pop(slot, None)
        self.slot_of[key] = slot
        self._layers[slot] = key[0]
        self._places[slot] = key[0] * self._scores.shape[1] + key[1]

    def pin(self, key: ExpertKey) -> int:
        slot = self.slot_of[key]
        self._pins[slot] = self._pins.get(slot, 0) + 1
        return slot

    def unpin(self, key: ExpertKey) -> None:
        slot = self.slot_of[key]
        if left := self._pins.pop(slot) - 1:
            self._pins[slot] = left

    def discard(self, key: ExpertKey) -> None:
        """Undo a claim whose slot was never filled."""
        slot = self.slot_of.pop(key)
        del self._pins[slot]
        self._empty[slot] = None
