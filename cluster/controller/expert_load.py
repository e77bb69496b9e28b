"""Counting the rows that each expert has had lately, for the placement and for the router's page."""

import asyncio
from typing import NoReturn

import numpy as np

from moesaic.cluster.controller.processes.control_api import WorkerApi
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment
from moesaic.cluster.policies.expert_placement import Loads
from moesaic.cluster.policies.worker_states import State

_INTERVAL_S = 5.0
_ANSWER_TIMEOUT_S = 2
_LEAST_ROWS = 50  # for each expert, before the measured load is trusted


def trusted_load(deployment: Deployment) -> Loads:
    """Return the measured load, or zeros while there are too few rows to tell an uneven load from chance."""
    if deployment.expert_rows and np.mean(deployment.expert_rows) >= _LEAST_ROWS:
        return deployment.expert_rows
    return [[0.0] * len(layer) for layer in deployment.placement.holders]


async def keep_counting_rows(state: ClusterState) -> NoReturn:
    deployment = state.deployment
    pool = deployment.attention if deployment.is_colocated else deployment.experts
    half_life_s = state.config.experts.rebalance_s
    interval_s = min(_INTERVAL_S, half_life_s)
    while True:
        await asyncio.sleep(interval_s)
        processes = [worker.process for worker in pool.in_state(State.READY, State.DRAINING) if worker.process]
        calls = [asyncio.wait_for(process.call(WorkerApi.take_load), _ANSWER_TIMEOUT_S) for process in processes]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        new_rows = np.sum([rows for rows in answers if isinstance(rows, list)], axis=0)
        if new_rows.any():  # an idle cluster keeps what it knows
            old_rows = np.array(deployment.expert_rows or 0) * 0.5 ** (interval_s / half_life_s)
            deployment.expert_rows = (new_rows + old_rows).tolist()
            state.changes.notify()
