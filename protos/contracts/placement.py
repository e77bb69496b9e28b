"""Which expert worker holds which expert, and which one a caller should ask."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """`holders[layer][expert]` lists the ids of the workers that hold that expert, first choice first."""

    version: int
    holders: tuple[tuple[tuple[str, ...], ...], ...]
    hot: frozenset[tuple[int, int]] = frozenset()  # experts whose callers spread over all the holders

    def held_by(self, worker_id: str) -> list[tuple[int, int]]:
        """The (layer, expert) pairs that one worker must load."""
        return [
            (layer, expert)
            for layer, experts in enumerate(self.holders)
            for expert, workers in enumerate(experts)
            if worker_id in workers
        ]

    def routes(self, reachable: Sequence[str], near: Collection[str] = (), turn: int = 0) -> list[list[str]]:
        """The worker to call for each expert: a holder that is `near`, then any holder, then anyone, who must read it
        from the checkpoint. `turn` is the caller's own number.
        """

        def route(layer: int, expert: int) -> str:
            holders = [name for name in self.holders[layer][expert] if name in reachable]
            if not holders:  # by rank among the layer's orphans, so that they spread evenly
                orphans[layer] += 1
                return reachable[(layer + orphans[layer]) % len(reachable)]
            holders = [name for name in holders if name in near] or holders
            return holders[turn % len(holders) if (layer, expert) in self.hot else 0]

        orphans = [0] * len(self.holders)
        return [[route(layer, expert) for expert in range(len(own))] for layer, own in enumerate(self.holders)]
