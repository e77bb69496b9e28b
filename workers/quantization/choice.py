"""Choosing the parts that get more bits, so that a checkpoint of a given size loses least."""

from collections.abc import Sequence
from typing import NamedTuple


class Upgrade(NamedTuple):
    """What more bits for one part would cost and gain."""

    extra_bytes: int
    avoided_loss: float


def choose_upgrades(upgrades: Sequence[Upgrade], spare_bytes: int) -> set[int]:
    """The indices of the upgrades that together avoid the most loss within `spare_bytes`.

    It is exact. After each upgrade it keeps only the sets that no smaller set matches, and those are few, since a
    model's parts come in few sizes.
    """
    frontier: list[tuple[int, float, tuple[int, ...]]] = [(0, 0.0, ())]  # ever larger, and ever better
    for index, (extra_bytes, avoided_loss) in enumerate(upgrades):
        grown = [(size + extra_bytes, gain + avoided_loss, (*own, index)) for size, gain, own in frontier]
        candidates = sorted((own for own in (*frontier, *grown) if own[0] <= spare_bytes), key=lambda own: own[:2])
        frontier = candidates[:1]
        for candidate in candidates[1:]:
            if candidate[1] > frontier[-1][1]:
                frontier.append(candidate)
    return set(frontier[-1][2])
