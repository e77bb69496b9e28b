"""Which expert worker holds which expert."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """`holders[layer][expert]` lists the ids of the workers that hold that expert, first choice first."""

    version: int
    holders: tuple[tuple[tuple[str, ...], ...], ...]

    def held_by(self, worker_id: str) -> list[tuple[int, int]]:
        """The (layer, expert) pairs that one worker must load."""
        return [
            (layer, expert)
            for layer, experts in enumerate(self.holders)
            for expert, workers in enumerate(experts)
            if worker_id in workers
        ]
