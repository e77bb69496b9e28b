"""Moving experts while the cluster serves: load the new copies, switch the attention workers, drop the old copies."""

import asyncio
import contextlib
import itertools
import logging
import math
from typing import NoReturn

import numpy as np

from moesaic.cluster.controller.processes.interfaces import ExpertWorkerApi, WorkerApi
from moesaic.cluster.controller.processes.waits import first_of, now_s, watch_progress
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Group, Worker
from moesaic.cluster.controller.state.health import may_shrink
from moesaic.cluster.controller.state.store import StateStore
from moesaic.cluster.controller.worker_replacement import WorkerSupervisor
from moesaic.cluster.policies.expert_placement import imbalance, place_experts
from moesaic.cluster.policies.worker_states import State
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.errors import MoesaicError
from moesaic.protos.process.back_off import BackOff
from moesaic.protos.process.logs import log_event

logger = logging.getLogger(__name__)

_WORTH_A_MOVE = 0.9  # a new placement must bring the imbalance below this share of the present one
_LEAST_ROWS = 50  # for each expert, before the measured load is trusted: with fewer, an uneven load may be chance
_COUNT_INTERVAL_S = 5.0
_COUNT_TIMEOUT_S = 2


async def keep_counting_rows(state: ClusterState, deployment: Deployment) -> None:
    """Count the rows that each expert has had lately in all groups, for the placements and for the router's page.

    Each answer has a count for every expert of the model, so groups take turns. A worker counts on until it is asked.
    """
    if not deployment.settings.has_experts:
        return
    half_life_s = deployment.config.experts.rebalance_s
    interval_s = min(_COUNT_INTERVAL_S, half_life_s)
    for turn in itertools.count():
        await asyncio.sleep(interval_s)
        turns = max(min(len(deployment.groups), int(half_life_s / interval_s)), 1)
        groups = list(deployment.groups.values())[turn % turns :: turns]
        pools = [group.attention if deployment.is_colocated else group.experts for group in groups]
        workers = [worker for pool in pools for worker in pool.in_state(State.READY, State.DRAINING)]
        processes = [worker.process for worker in workers if worker.process]
        calls = [asyncio.wait_for(process.call(WorkerApi.take_load), _COUNT_TIMEOUT_S) for process in processes]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        new_rows = np.sum([rows for rows in answers if isinstance(rows, list)], axis=0)
        if new_rows.any():  # an idle cluster keeps what it knows
            old_rows = np.array(deployment.expert_rows or 0) * 0.5 ** (interval_s / half_life_s)
            deployment.expert_rows = (new_rows + old_rows).tolist()
            state.changes.notify()


class ExpertMover:
    """The task that changes one group's placement when its expert pool has changed, or its load has become uneven."""

    def __init__(self, state: ClusterState, group: Group, store: StateStore, supervisor: WorkerSupervisor) -> None:
        self._state = state
        self._deployment = supervisor.deployment
        self._group = group
        self._store = store
        self._supervisor = supervisor
        self._has_extra_copies = False  # from a move that a loss has cut short

    async def run(self) -> NoReturn:
        state = self._state
        group = self._group
        await state.changes.until(lambda: state.has_started and not state.is_taking_over)
        if group.is_moving:
            await self._finish_move(group.experts.in_state(State.READY))
        while True:
            await self._await_reason()
            holders = group.experts.in_state(State.READY)
            is_outdated = self._is_outdated()
            loads = self._deployment.expert_rows
            if not loads or np.mean(loads) < _LEAST_ROWS:
                loads = []
            # Nobody counts the rows of memory tables, whose layers come last.
            loads = loads + [[0.0] * len(layer) for layer in group.placement.holders[len(loads) :]]
            nodes = {worker.id: worker.layout.node.id for worker in holders}
            copies = self._deployment.config.experts.copies
            before = math.inf if is_outdated else imbalance(group.placement, loads)
            if _WORTH_A_MOVE * before <= 1:  # no placement has an imbalance below 1
                continue
            new = await asyncio.to_thread(place_experts, nodes, loads, copies, group.placement)
            if not is_outdated:
                after = imbalance(new, loads)
                if after >= _WORTH_A_MOVE * before:
                    continue
                log_event(logger, "moving experts", imbalance_before=round(before, 2), imbalance_after=round(after, 2))
            await self._move(holders, new)

    def _is_outdated(self) -> bool:
        return self._has_extra_copies or self._group.has_old_budgets or not self._group.is_placement_current

    def _has_enough_holders(self) -> bool:
        """While other groups serve, one without experts waits for its whole pool, so that it loads them only once."""
        group = self._group
        if not group.experts.in_state(State.READY):
            return False
        if self._deployment.stage is Stage.STARTING and not self._deployment.share:
            return group.experts.is_complete
        return group.has_experts or group.experts.is_complete or group in self._deployment.serving_groups

    async def _await_reason(self) -> None:
        """Wait until the placement is outdated, or it is time to look at the balance."""
        due_s = now_s() + self._deployment.config.experts.rebalance_s

        def has_reason() -> bool:
            is_wanted = self._is_outdated() or (now_s() >= due_s and may_shrink(self._state, [self._group]))
            return is_wanted and self._has_enough_holders()

        self._state.changes.notify_at(due_s)
        await self._state.changes.until(has_reason)

    async def _move(self, holders: list[Worker], placement: Placement) -> None:
        group = self._group
        group.is_moving = True
        group.has_old_budgets = False
        await self._hold_shares(holders, placement, keep_old=True)
        if not any(worker.is_stopping for worker in holders):
            group.placement = placement
            for worker in group.experts.workers:
                worker.has_share = worker in holders
            group.is_placement_saved = False
            await self._store.save()
            group.is_placement_saved = True
            self._state.changes.notify()
        await self._finish_move(holders)

    async def _finish_move(self, holders: list[Worker]) -> None:
        """Drop the old copies once they are unused. After a loss, all copies are kept for the next move."""
        with contextlib.suppress(TimeoutError):  # a call under the old placement is still answered, from the checkpoint
            async with asyncio.timeout(self._state.config.drain_timeout_s):
                await asyncio.gather(*map(self._await_switch, self._group.callers))
        if not any(worker.is_stopping for worker in holders):
            await self._hold_shares(holders, self._group.placement, keep_old=False)
        self._has_extra_copies = any(worker.is_stopping for worker in holders)
        self._group.is_moving = False
        self._state.changes.notify()

    async def _hold_shares(self, holders: list[Worker], placement: Placement, keep_old: bool) -> None:
        async def hold(worker: Worker) -> None:
            assert worker.process
            share = placement.held_by(worker.id)
            share_bytes = self._deployment.layout.weights.bytes_of(share)
            budget_bytes = self._state.free_capacity(self._deployment).dram_budget(worker.layout, share_bytes)
            stall = watch_progress(worker.process, "moving experts", self._state.config.stall_timeout_s)
            await first_of(worker.process.call(ExpertWorkerApi.hold, share, budget_bytes, keep_old), stall)
            await self._supervisor.measure(worker)

        await asyncio.gather(*(self._supervisor.attempt(worker, hold) for worker in holders))

    async def _await_switch(self, worker: Worker) -> None:
        """Wait until an attention worker follows the placement, unless it is silent or has no link to switch."""

        async def measure_until_switched() -> None:
            """A worker switches between two of its steps, and has no call that waits for that."""
            back_off = BackOff(first_s=0.01, longest_s=0.1)
            while worker.measured.placement_version < self._group.placement.version:
                await asyncio.sleep(back_off.next_pause_s())
                with contextlib.suppress(MoesaicError):  # its supervisor finds out whether it is dead
                    await self._supervisor.measure(worker)
                    if not worker.measured.links:
                        return

        if worker.address:
            is_gone = self._state.changes.until(lambda: worker.is_silent or worker.is_stopping)
            await first_of(measure_until_switched(), is_gone)
