"""What to do with a pool's workers so that it gets the size that is wanted.

    starting --> standby <--> ready <--> draining --> standby --> ended

A worker that has loaded, or has drained, is on standby. From there it goes into service or is ended.
"""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

State = Literal["starting", "standby", "ready", "draining"]

_LONGEST_PAUSE_S = 30.0
_PROVEN_AFTER_S = 10.0


class Resize(NamedTuple):
    promote: list[str]
    drain: list[str]
    end: list[str]
    start: int


def resize(
    states: Mapping[str, State], wanted: int, standby: int, may_shrink: bool, suspects: Collection[str] = ()
) -> Resize:
    """`states` lists the oldest first. Those stay, for their warm caches. A standby steps in for a suspect."""
    starting, waiting, ready, draining = (
        [name for name in states if states[name] == state] for state in ("starting", "standby", "ready", "draining")
    )
    lacking = max(wanted - sum(name not in suspects for name in ready), 0)
    promote = [name for name in (*draining, *waiting) if name not in suspects][:lacking]
    spare = [name for name in (*waiting, *starting) if name not in promote]
    needed = max(wanted - len(ready) - len(promote), 0) + standby
    start = max(needed - len(spare) - len(set(draining) - set(promote)) - len(ready[wanted:]), 0)
    return Resize(promote, ready[wanted:], spare[needed:], start) if may_shrink else Resize(promote, [], [], start)


class BackOff:
    """A process that had proven itself is replaced at once. Each that fails sooner doubles the pause."""

    def __init__(self) -> None:
        self.next_start_s = 0.0
        self._pause_s = 0.0

    def note_loss(self, served_s: float, now_s: float) -> None:
        self._pause_s = 0.0 if served_s >= _PROVEN_AFTER_S else min(max(2 * self._pause_s, 0.5), _LONGEST_PAUSE_S)
        self.next_start_s = now_s + self._pause_s
