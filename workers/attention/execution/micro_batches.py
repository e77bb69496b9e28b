"""Cutting a step into micro-batches, so that one computes while the others' rows are in flight or with the experts."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from moesaic.workers.attention.scheduling.sequence import Chunk

_LEAST_TO_HIDE = 0.1  # of a step's time, for a cut to be worth a try
_SIZES_PER_OCTAVE = 2
_RETRY_STEPS = 100
_SMOOTHING = 0.3


def cut(chunks: list[Chunk], count: int) -> list[list[Chunk]]:
    """Parts of equal size, in order. Each layer runs them in that order, so a part finds the keys and values that an
    earlier one wrote.
    """
    total = sum(chunk.end - chunk.start for chunk in chunks)
    count = min(count, total)
    parts: list[list[Chunk]] = [[] for _ in range(count)]
    index = taken = 0
    for chunk in chunks:
        start = chunk.start
        while start < chunk.end:
            limit = total * (index + 1) // count
            end = min(chunk.end, start + limit - taken)
            parts[index].append(Chunk(chunk.sequence, start, end))
            taken, start = taken + end - start, end
            index += taken == limit
    return parts


class Timing(NamedTuple):
    total_s: float
    waited_s: float  # for replies
    experts_s: float  # of the wait, if the step was not cut


@dataclass
class _Size:
    """What is known of steps of about one size."""

    steps: int = 0
    hideable: float = 0.0  # the share of an uncut step that overlap could hide
    token_s: dict[int, float] = field(default_factory=dict)  # by the number of micro-batches


class MicroBatchPolicy:
    """Each micro-batch reads the weights again, so a cut can lose, by an amount that no formula knows. An uncut step
    shows how much there is to hide. If that is enough, more parts are tried for as long as they measure faster.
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
        best, most = min(size.token_s, key=size.token_s.__getitem__), min(self._most, tokens)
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
        if count == 1:
            own_s, transfer_s = timing.total_s - timing.waited_s, max(timing.waited_s - timing.experts_s, 0)
            stages = (own_s + timing.experts_s,) if self._shares_cores else (own_s, timing.experts_s)
            hideable = 1 - max(*stages, transfer_s) / timing.total_s
            size.hideable += (_SMOOTHING if size.token_s else 1) * (hideable - size.hideable)
        known_s = size.token_s.get(count, token_s)
        size.token_s[count] = known_s + _SMOOTHING * (token_s - known_s)

    def _size(self, tokens: int) -> _Size:
        return self._sizes.setdefault(round(math.log2(tokens) * _SIZES_PER_OCTAVE), _Size())
