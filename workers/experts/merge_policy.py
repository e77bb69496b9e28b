"""Which layer an expert worker should run next, so that calls from different attention workers meet.

Attention workers are independent, so they drift to different layers, and then each call reads the weights for
itself. While the experts are the bottleneck, calls that are ahead are held and the rearmost are served, until all are
at one layer and share every pass.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

MAX_HOLD_S = 0.25  # after this a call goes next, whoever is behind
_SMOOTHING = 0.1


class Waiting(NamedTuple):
    layer: int
    pairs: int
    since_s: float


class Decision(NamedTuple):
    layer: int | None  # None to wait for another call,
    wait_s: float = 0.0  # at most this long


class MergePolicy:
    def __init__(self, layers: int, plenty_pairs: int) -> None:
        """A call of `plenty_pairs` is bound by arithmetic, and has nothing to gain from company."""
        self._layers = layers
        self.plenty_pairs = plenty_pairs
        self._away: dict[Hashable, tuple[int, float]] = {}  # each caller's next layer, and when it was last served
        self._away_s: float | None = None  # from a reply to that caller's next call
        self._pass_s = self._free_since_s = 0.0

    def arrived(self, caller: Hashable, call: Waiting) -> None:
        if (away := self._away.pop(caller, None)) and call.layer:  # between steps a caller does more than a layer
            away_s = min(call.since_s - away[1], MAX_HOLD_S)
            self._away_s = away_s if self._away_s is None else self._away_s + _SMOOTHING * (away_s - self._away_s)

    def served(self, calls: Mapping[Hashable, Waiting], started_s: float, ended_s: float) -> None:
        self._free_since_s = ended_s
        if all(call.pairs < self.plenty_pairs for call in calls.values()):
            self._pass_s += (_SMOOTHING if self._pass_s else 1) * (ended_s - started_s - self._pass_s)
            for caller, call in calls.items():
                self._away[caller] = (call.layer + 1) % self._layers, ended_s

    def choose(self, waiting: Mapping[Hashable, Waiting], now_s: float) -> Decision:
        first = min(waiting.values(), key=lambda call: call.since_s)
        if len(waiting) + len(self._away) == 1 or now_s - first.since_s >= MAX_HOLD_S:
            return Decision(first.layer)
        if any(call.pairs >= self.plenty_pairs for call in waiting.values()):
            return Decision(first.layer)
        self._away = {caller: away for caller, away in self._away.items() if now_s - away[1] < MAX_HOLD_S}
        # What a shared pass saves. If that is less than a caller's own work, the experts are no bottleneck.
        patience_s = (len(waiting) + len(self._away) - 1) * self._pass_s
        if self._away_s is None or patience_s <= self._away_s:
            return Decision(first.layer)
        rear = self._rearmost({call.layer for call in waiting.values()} | {layer for layer, _ in self._away.values()})
        if not (expected := [caller for caller, (layer, _) in self._away.items() if layer == rear]):
            return Decision(rear)
        until_s = min(max(self._free_since_s, first.since_s) + patience_s, first.since_s + MAX_HOLD_S)
        if now_s < until_s:
            return Decision(None, until_s - now_s)
        for caller in expected:  # it has gone idle, or is too slow to wait for
            del self._away[caller]
        return self.choose(waiting, now_s)

    def _rearmost(self, layers: set[int]) -> int:
        """Layers form a ring, so the rear is where the widest gap ends."""
        ordered = sorted(layers)
        return max(
            zip(ordered[-1:] + ordered, ordered, strict=False), key=lambda gap: (gap[1] - gap[0]) % self._layers
        )[1]
