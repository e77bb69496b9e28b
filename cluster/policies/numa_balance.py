"""Keeping the workers that are in service spread evenly over the NUMA nodes, while pools shrink and spares step in."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from moesaic.cluster.policies.worker_states import State

_FIRST_TO_SERVE = (State.READY, State.DRAINING, State.STANDBY, State.STARTING)


def most_needed_first(
    states: Mapping[str, State], places: Mapping[str, Hashable], taken: Iterable[Hashable]
) -> dict[str, State]:
    """Order a pool's workers by how many others come before each in its place, and otherwise leave their order.

    `places` has the NUMA nodes of those that are bound, and `taken` those of other groups' workers in service.
    """
    counts = Counter(taken)
    before = dict.fromkeys(states, 0)
    for name in sorted(filter(places.__contains__, states), key=lambda name: _FIRST_TO_SERVE.index(states[name])):
        before[name] = counts[places[name]]
        counts[places[name]] += 1
    return {name: states[name] for name in sorted(states, key=before.__getitem__)}


def better_placed(states: Mapping[str, State], places: Mapping[str, Hashable], taken: Iterable[Hashable]) -> str | None:
    """Return a standby worker that would even out the places if it served instead of one in the fullest, or None."""
    in_service = [place for name, place in places.items() if states[name] is State.READY]
    counts = Counter([*taken, *in_service])
    most = max((counts[place] for place in in_service), default=0)
    standby = [name for name in places if states[name] is State.STANDBY and counts[places[name]] + 1 < most]
    return min(standby, key=lambda name: counts[places[name]], default=None)
