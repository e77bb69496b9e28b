"""Choosing how many micro-batches a step is cut into."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_LEAST_TO_HIDE = 0.1  # of a step's time, for a cut to be worth a try
_SIZES_PER_OCTAVE = 2
_RETRY_STEPS = 100
_SMOOTHING = 0.3


class Timing(NamedTuple):
    """Where one step's time went."""

    total_s: float
    waited_s: float | None  # for replies, if that is known
    experts_s: float = 0.0  # the part of the wait in which experts computed, if the step was not cut


@dataclass
class _Size:
    """What is known of steps of about one size."""

    steps: int = 0
    hideable: float = 0.0  # the share of an uncut step that overlap could hide
    token_s: dict[int, float] = field(default_factory=dict)  # by the number of micro-batches


class MicroBatchPolicy:
    """Finds the fastest number of micro-batches for each size of step, by measuring.

    Each micro-batch reads the weights again, so a cut can cost more than its overlap gains. An uncut step shows how
    much waiting there is to hide. If that is enough, more parts are tried for as long as they are faster.
    """

    def __init__(self, most: int, shares_cores: bool) -> None:
        """Where attention and experts share their cores, only transfers can be hidden."""
        self._most = most
        self._shares_cores = shares_cores
        self._sizes: dict[int, _Size] = {}

    def choose(self, tokens: int) -> int:
        size = self._size(tokens)
        if size.hideable < _LEAST_TO_HIDE:
            return 1
        best = min(size.token_s, key=size.token_s.__getitem__)
        most = min(self._most, tokens)
        if best < most and best + 1 not in size.token_s:
            return best + 1
        turn, phase = divmod(size.steps, _RETRY_STEPS)
        if phase == 0:  # loads and links change, so the neighbours get another try now and then
            best += 1 if turn % 2 else -1
        return max(min(best, most), 1)

    def record(self, tokens: int, count: int, timing: Timing) -> None:
        size = self._size(tokens)
        size.steps += 1
        token_s = timing.total_s / tokens
        if timing.waited_s is None:  # so only trying a cut can show what it gains
            size.hideable = 1
        elif count == 1:
            own_s = timing.total_s - timing.waited_s
            transfer_s = max(timing.waited_s - timing.experts_s, 0)
            stages = (own_s + timing.experts_s,) if self._shares_cores else (own_s, timing.experts_s)
            hideable = 1 - max(*stages, transfer_s) / timing.total_s
            size.hideable += (_SMOOTHING if size.token_s else 1) * (hideable - size.hideable)
        known_s = size.token_s.get(count, token_s)
        size.token_s[count] = known_s + _SMOOTHING * (token_s - known_s)

    def _size(self, tokens: int) -> _Size:
        return self._sizes.setdefault(round(math.log2(tokens) * _SIZES_PER_OCTAVE), _Size())
