"""Which experts a tier keeps.

Layers come round in a cycle, which is the worst case for evicting the least recently used. So the victim is the least
popular instead. An unpopular expert then takes the slot of the last one like it, and the popular ones stay.
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Key: TypeAlias = tuple[int, int]  # layer, expert
Scores: TypeAlias = NDArray[np.float64]  # [layers, experts]

_DECAY = 0.97  # for each token
_MOST_TOKENS = 8  # that one call counts as, so that a prefill informs the scores and does not replace them
_CYCLE_DISCOUNT = 0.5  # a slot earns nothing until its layer comes round again


def note_call(scores: Scores, layer: int, tokens: int, shares: NDArray[np.float64]) -> None:
    """`shares` gives the part of the call's tokens that use each expert."""
    weight = min(tokens, _MOST_TOKENS)
    scores[layer] = scores[layer] * _DECAY**weight + shares * weight


def hottest_first(keys: Iterable[Key], scores: Scores) -> list[Key]:
    """Among equals, layers take turns."""
    return sorted(keys, key=lambda key: (-scores[key], key[1], key[0]))


class Slots:
    """A pinned slot is being read or written, and is never evicted."""

    def __init__(self, count: int, scores: Scores) -> None:
        self.count = count
        self._scores = scores
        self._slot_of: dict[Key, int] = {}
        self._keys = np.full((2, count), -1)  # -1 in an empty slot
        self._pins = np.zeros(count, np.int32)

    def __len__(self) -> int:
        return len(self._slot_of)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._slot_of)

    def __contains__(self, key: Key) -> bool:
        return key in self._slot_of

    def __getitem__(self, key: Key) -> int:
        return self._slot_of[key]

    def can_claim(self) -> bool:
        return not self._pins.all()

    def claim(self, key: Key) -> int:
        """A slot for an expert that has none, pinned."""
        layers, experts = self._keys
        waits = (layers - key[0] - 1) % len(self._scores) / len(self._scores)
        worth = np.where(layers < 0, -1, self._scores[layers, experts] / (1 + _CYCLE_DISCOUNT * waits))
        slot = int(np.where(self._pins, np.inf, worth).argmin())
        self._slot_of.pop((int(layers[slot]), int(experts[slot])), None)
        self._slot_of[key], self._keys[:, slot] = slot, key
        return self.pin(key)

    def adopt(self, key: Key, slot: int) -> None:
        """An empty slot turns out to hold that expert."""
        self._slot_of[key], self._keys[:, slot] = slot, key

    def pin(self, key: Key) -> int:
        self._pins[slot := self._slot_of[key]] += 1
        return slot

    def unpin(self, key: Key) -> None:
        self._pins[self._slot_of[key]] -= 1

    def discard(self, key: Key) -> None:
        """Undo a claim whose slot was never filled."""
        slot = self._slot_of.pop(key)
        self._keys[:, slot], self._pins[slot] = -1, 0
