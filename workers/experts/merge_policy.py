"""Choosing the layer that an expert worker runs next, so that calls from different attention workers can be merged.

Attention workers are independent, so they drift to different layers, and then each call reads the weights for
itself. While the experts are the bottleneck, the policy delays the callers that are ahead and serves the one that is
furthest behind, until all are at the same layer and share every pass.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

MAX_HOLD_S = 0.25  # a call that has waited this long runs next, even if others are behind it
_SMOOTHING = 0.1


class WaitingCall(NamedTuple):
    """A call that waits for its pass."""

    layer: int
    pairs: int
    since_s: float


class Decision(NamedTuple):
    """Either the layer to run now, or if that is None, the longest time to wait for another call."""

    layer: int | None
    wait_s: float = 0.0


class _Expected(NamedTuple):
    layer: int  # of the caller's next call
    served_s: float  # when its last call ended


class MergePolicy:
    """The rule for which calls run next, with the running averages that it rests on."""

    def __init__(self, layers: int, large_call_pairs: int) -> None:
        """A call with `large_call_pairs` or more is limited by arithmetic, and gains nothing from being merged."""
        self._layers = layers
        self.large_call_pairs = large_call_pairs
        self._away: dict[Hashable, _Expected] = {}  # the callers that are busy with their own part of a layer
        self._away_s: float | None = None  # the average time from a reply to that caller's next call
        self._pass_s = 0.0  # the average time of a pass
        self._free_since_s = 0.0

    def arrived(self, caller: Hashable, call: WaitingCall) -> None:
        expected = self._away.pop(caller, None)
        if expected and call.layer:  # the time before layer 0 includes the work between steps, so it does not count
            away_s = min(call.since_s - expected.served_s, MAX_HOLD_S)
            self._away_s = away_s if self._away_s is None else self._away_s + _SMOOTHING * (away_s - self._away_s)

    def served(self, calls: Mapping[Hashable, WaitingCall], started_s: float, ended_s: float) -> None:
        self._free_since_s = ended_s
        if all(call.pairs < self.large_call_pairs for call in calls.values()):
            self._pass_s += (_SMOOTHING if self._pass_s else 1) * (ended_s - started_s - self._pass_s)
            for caller, call in calls.items():
                self._away[caller] = _Expected((call.layer + 1) % self._layers, ended_s)

    def choose(self, waiting: Mapping[Hashable, WaitingCall], now_s: float) -> Decision:
        first = min(waiting.values(), key=lambda call: call.since_s)
        if len(waiting) + len(self._away) == 1 or now_s - first.since_s >= MAX_HOLD_S:
            return Decision(first.layer)
        if any(call.pairs >= self.large_call_pairs for call in waiting.values()):
            return Decision(first.layer)
        self._away = {caller: away for caller, away in self._away.items() if now_s - away.served_s < MAX_HOLD_S}
        # If merging saves less time than a caller's own work takes, the experts are not the bottleneck.
        saving_s = (len(waiting) + len(self._away) - 1) * self._pass_s
        if self._away_s is None or saving_s <= self._away_s:
            return Decision(first.layer)
        behind = self._furthest_behind({call.layer for call in waiting.values()})
        expected = [caller for caller, away in self._away.items() if away.layer == behind]
        if not expected:
            return Decision(behind)
        until_s = min(max(self._free_since_s, first.since_s) + saving_s, first.since_s + MAX_HOLD_S)
        if now_s < until_s:
            return Decision(None, until_s - now_s)
        for caller in expected:  # it has gone idle, or is too slow to wait for
            del self._away[caller]
        return self.choose(waiting, now_s)

    def _furthest_behind(self, layers: set[int]) -> int:
        """The layer of the caller that is furthest behind. Layers repeat in a cycle, so it follows the widest gap."""
        ordered = sorted(layers | {away.layer for away in self._away.values()})
        previous = dict(zip(ordered, ordered[-1:] + ordered, strict=False))
        return max(ordered, key=lambda layer: (layer - previous[layer]) % self._layers)
