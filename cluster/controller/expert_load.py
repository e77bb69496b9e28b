"""The rows that each expert has had lately, for the placement and for the router's page."""

import asyncio
from collections.abc import Callable

import numpy as np

from moesaic.cluster.controller.state import ClusterState
from moesaic.cluster.controller.worker_supervisor import WorkerSupervisor
from moesaic.cluster.policies.expert_placement import Loads
from moesaic.protos.contracts.roles import Role

_INTERVAL_S = 5.0
_ANSWER_TIMEOUT_S = 2
_LEAST_ROWS = 50  # for each expert, before measured load is believed


class ExpertLoad:
    def __init__(self, ledger: ClusterState, fleet: WorkerSupervisor, half_life_s: float) -> None:
        self.rows: list[list[float]] = []
        self._ledger, self._fleet, self._half_life_s = ledger, fleet, half_life_s

    def believed(self) -> Loads:
        """Zeros, while there are too few rows to tell chance from skew."""
        if self.rows and np.mean(self.rows) >= _LEAST_ROWS:
            return self.rows
        return [[0.0] * len(layer) for layer in self._ledger.placement.holders]

    async def follow(self, on_change: Callable[[], None]) -> None:
        role = Role.EXPERT if self._ledger.placement.holders else Role.ATTENTION
        interval_s = min(_INTERVAL_S, self._half_life_s)
        while True:
            await asyncio.sleep(interval_s)
            lives = [self._fleet.lives[member.id] for member in self._ledger.pool(role, "ready", "draining")]
            calls = [asyncio.wait_for(life.actor.call("take_load"), _ANSWER_TIMEOUT_S) for life in lives]
            answers = await asyncio.gather(*calls, return_exceptions=True)
            new = np.sum([rows for rows in answers if isinstance(rows, list)], axis=0)
            if new.any():  # an idle cluster keeps what it knows
                self.rows = (new + np.array(self.rows or 0) * 0.5 ** (interval_s / self._half_life_s)).tolist()
                on_change()
