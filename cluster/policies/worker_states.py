"""A worker's states, and which workers must change state so that their pool gets the size that is wanted."""

from collections.abc import Collection, Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from moesaic.protos.process.back_off import PROVEN_AFTER_S, BackOff


class State(StrEnum):
    """Where a worker is in its life. `status` shows these words, and leaves out workers that are stopping."""

    STARTING = "starting"
    STANDBY = "standby"  # loaded, and without work
    READY = "ready"  # in service
    DRAINING = "draining"  # it gets no new work, and finishes or hands over what it has
    STOPPING = "stopping"  # it is forgotten once its process has been killed


class Event(Enum):
    """What changes a worker's state."""

    LOADED = auto()
    NEEDED = auto()
    NOT_NEEDED = auto()
    DRAINED = auto()
    LOST = auto()  # it has died, failed or stayed silent


TRANSITIONS = {
    State.STARTING: {Event.LOADED: State.STANDBY, Event.NOT_NEEDED: State.STOPPING, Event.LOST: State.STOPPING},
    State.STANDBY: {Event.NEEDED: State.READY, Event.NOT_NEEDED: State.STOPPING, Event.LOST: State.STOPPING},
    State.READY: {Event.NOT_NEEDED: State.DRAINING, Event.LOST: State.STOPPING},
    State.DRAINING: {Event.NEEDED: State.READY, Event.DRAINED: State.STANDBY, Event.LOST: State.STOPPING},
}


class Resize(NamedTuple):
    """The next steps towards a pool's size."""

    events: dict[str, Event]  # by worker
    start: int  # how many new workers it needs


def resize(
    states: Mapping[str, State], wanted: int, standby: int, may_shrink: bool, suspects: Collection[str] = ()
) -> Resize:
    """`states` lists the oldest workers first, and those stay, since their caches are warm.

    A worker that is draining or on standby takes the place of one of the `suspects`.
    """

    def in_state(*asked: State) -> list[str]:
        return [name for state in asked for name in states if states[name] is state]

    ready = in_state(State.READY)
    lacking = max(wanted - len(set(ready) - set(suspects)), 0)
    promoted = [name for name in in_state(State.DRAINING, State.STANDBY) if name not in suspects][:lacking]
    spare = [name for name in in_state(State.STANDBY, State.STARTING) if name not in promoted]
    soon_spare = [name for name in in_state(State.DRAINING) if name not in promoted] + ready[wanted:]
    spares_needed = max(wanted - len(ready) - len(promoted), 0) + standby
    events = dict.fromkeys(promoted, Event.NEEDED)
    if may_shrink:
        events |= dict.fromkeys(ready[wanted:] + spare[spares_needed:], Event.NOT_NEEDED)
    return Resize(events, max(spares_needed - len(spare) - len(soon_spare), 0))


def replacement_back_off() -> BackOff:
    return BackOff(first_s=0.5, longest_s=30.0)


def replacement_pause_s(back_off: BackOff, served_s: float) -> float:
    """A process that has served for a while is replaced at once. Each one that fails sooner doubles the pause."""
    if served_s < PROVEN_AFTER_S:
        return back_off.next_pause_s()
    back_off.reset()
    return 0.0
