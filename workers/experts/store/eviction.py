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
        self._keys = np.full((2, count), -1)  # each slot's layer and expert, or -1 if it is empty
        self._pins = np.zeros(count, np.int32)

    def __contains__(self, key: ExpertKey) -> bool:
        return key in self.slot_of

    def can_claim(self) -> bool:
        return not self._pins.all()

    def claim(self, key: ExpertKey) -> int:
        """Give a pinned slot to an expert that has none. If no slot is empty, evict the expert that is worth least."""
        layers, experts = self._keys
        waits = (layers - key[0] - 1) % len(self._scores) / len(self._scores)  # as fractions of the cycle
        worth = np.where(layers < 0, -1, self._scores[layers, experts] / (1 + _CYCLE_DISCOUNT * waits))
        slot = int(np.where(self._pins, np.inf, worth).argmin())
        self.slot_of.pop((int(layers[slot]), int(experts[slot])), None)
        self.assign(key, slot)
        return self.pin(key)

    def assign(self, key: ExpertKey, slot: int) -> None:
        """Record that an empty slot holds this expert."""
        self.slot_of[key] = slot
        self._keys[:, slot] = key

    def pin(self, key: ExpertKey) -> int:
        slot = self.slot_of[key]
        self._pins[slot] += 1
        return slot

    def unpin(self, key: ExpertKey) -> None:
        self._pins[self.slot_of[key]] -= 1

    def discard(self, key: ExpertKey) -> None:
        """Undo a claim whose slot was never filled."""
        slot = self.slot_of.pop(key)
        self._keys[:, slot] = -1
        self._pins[slot] = 0
