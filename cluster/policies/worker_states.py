"""A worker's states, and which workers must change state so that their pool gets the size that is wanted."""

from collections.abc import Collection, Mapping
from enum import Enum, StrEnum, auto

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
    LOST = auto()  # it has died, failed or stayed silent, or its group has been removed


TRANSITIONS = {
    State.STARTING: {Event.LOADED: State.STANDBY, Event.NOT_NEEDED: State.STOPPING, Event.LOST: State.STOPPING},
    State.STANDBY: {Event.NEEDED: State.READY, Event.NOT_NEEDED: State.STOPPING, Event.LOST: State.STOPPING},
    State.READY: {Event.NOT_NEEDED: State.DRAINING, Event.LOST: State.STOPPING},
    State.DRAINING: {Event.NEEDED: State.READY, Event.DRAINED: State.STANDBY, Event.LOST: State.STOPPING},
}


def resize(
    states: Mapping[str, State], wanted: int, standby: int, may_shrink: bool, suspects: Collection[str] = ()
) -> tuple[dict[str, Event], int]:
    """Return the next event for each worker that must change state, and how many new workers the pool needs.

    `states` lists the oldest workers first, and those stay, since their caches are warm. A worker that is draining or
    on standby takes the place of one of the `suspects`.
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
    return events, max(spares_needed - len(spare) - len(soon_spare), 0)


class ReplacementPause:
    """The wait before a lost process is replaced: none if it had served for a while, and doubling while they fail."""

    def __init__(self) -> None:
        self._back_off = BackOff(first_s=0.5, longest_s=30.0)

    def after(self, served_s: float) -> float:
        if served_s < PROVEN_AFTER_S:
            return self._back_off.next_pause_s()
        self._back_off.reset()
        return 0.0
