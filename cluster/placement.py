"""Deciding which expert worker holds which expert."""

from collections.abc import Sequence

from moesaic.protos.placement import Placement


def place_experts(worker_ids: Sequence[str], layers: int, experts: int) -> Placement:
    """Deal the experts out in turn, carrying on from layer to layer.

    Any two workers' shares then differ by at most one, within each layer and in all.
    """
    if not worker_ids:
        return Placement(version=1, holders=())
    holders = tuple(
        tuple((worker_ids[(layer * experts + expert) % len(worker_ids)],) for expert in range(experts))
        for layer in range(layers)
    )
    return Placement(version=1, holders=holders)
