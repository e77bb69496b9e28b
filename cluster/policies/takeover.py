"""The order in which a new deployment grows, and an old one shrinks, where there is no room for both."""

from collections.abc import Mapping
from typing import TypeAlias

Sizes: TypeAlias = Mapping[str, int]  # under "groups", and under the key of each pool


def next_to_grow(sizes: Sizes, full: Sizes) -> str | None:
    """The pool that is furthest from its full size. Groups come last, so that each is added whole."""
    short = [key for key in sizes if key != "groups" and sizes[key] < full[key]]
    if short:
        return min(short, key=lambda key: sizes[key] / full[key])
    return "groups" if sizes["groups"] < full["groups"] else None


def next_to_shrink(sizes: Sizes, full: Sizes, fewest: Sizes) -> str | None:
    """The reverse of `next_to_grow`, down to the smallest deployment that still serves."""
    if sizes["groups"] > fewest["groups"]:
        return "groups"
    spare = [key for key in sizes if key != "groups" and sizes[key] > fewest[key]]
    return max(spare, key=lambda key: sizes[key] / max(full[key], 1), default=None)
