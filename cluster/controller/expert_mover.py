"""Moving experts while the cluster serves: load the new copies, switch the attention workers, drop the old ones."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.heartbeats import watch_progress
from moesaic.cluster.controller.state import ClusterState, WorkerRecord
from moesaic.cluster.controller.waits import first_of, until
from moesaic.cluster.controller.worker_supervisor import WorkerHandle, WorkerSupervisor
from moesaic.cluster.layout.free_capacity import FreeCapacity
from moesaic.cluster.policies.expert_placement import Loads, imbalance, place_experts
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import MoesaicError
from moesaic.protos.process.logs import log_event

logger = logging.getLogger(__name__)

_WORTH_A_MOVE = 0.9  # of the present imbalance
_ANSWER_TIMEOUT_S = 2


class ExpertMover:
    def __init__(
        self,
        config: Config,
        ledger: ClusterState,
        fleet: WorkerSupervisor,
        room: Callable[[], FreeCapacity],
        on_change: Callable[[], None],
    ) -> None:
        self.is_moving = False
        self._has_leftovers = False  # of a move that a loss has cut short
        self._config, self._ledger, self._fleet, self._room, self._on_change = config, ledger, fleet, room, on_change

    async def run(self, measured: Callable[[], Loads], may_shrink: Callable[[], bool]) -> None:
        ledger, due_s = self._ledger, time.monotonic() + self._config.experts.rebalance_s
        await until(lambda: ledger.has_started)
        if ledger.epoch > 1:  # the last controller may have died in the middle of a move
            await self._hold(ledger.pool(Role.EXPERT, "ready"), ledger.placement, keep_old=False)
        while True:
            await asyncio.sleep(0.1)
            holders = ledger.pool(Role.EXPERT, "ready")
            is_outdated = {member.id for member in holders} != ledger.placed or self._has_leftovers
            if holders and (is_outdated or (time.monotonic() > due_s and may_shrink())):
                loads = measured()
                nodes = {member.id: member.layout.node.id for member in holders}
                new = await asyncio.to_thread(
                    place_experts, nodes, loads, self._config.experts.copies, ledger.placement
                )
                if is_outdated:
                    await self._move(holders, new)
                elif (after := imbalance(new, loads)) < _WORTH_A_MOVE * (before := imbalance(ledger.placement, loads)):
                    log_event(
                        logger, "moving experts", imbalance_before=round(before, 2), imbalance_after=round(after, 2)
                    )
                    await self._move(holders, new)
                due_s = time.monotonic() + self._config.experts.rebalance_s

    async def _move(self, holders: list[WorkerRecord], placement: Placement) -> None:
        self.is_moving = True
        await self._hold(holders, placement, keep_old=True)
        names = {member.id for member in holders}
        if names <= self._fleet.lives.keys():  # if not, the others keep all that they have for the next move
            self._ledger.placement, self._ledger.placed = placement, names
            self._on_change()
            with contextlib.suppress(TimeoutError):  # a call under the old placement is still answered
                await asyncio.wait_for(self._await_switch(placement.version), self._config.drain_timeout_s)
        if names <= self._fleet.lives.keys():
            await self._hold(holders, placement, keep_old=False)
        self._has_leftovers = not names <= self._fleet.lives.keys()
        self.is_moving = False
        self._on_change()

    async def _hold(self, holders: list[WorkerRecord], placement: Placement, keep_old: bool) -> None:
        async def hold(member: WorkerRecord, life: WorkerHandle) -> None:
            keys = placement.held_by(member.id)
            budget_bytes = self._room().dram_budget(member.layout, self._ledger.layout.bytes_of(keys))
            try:
                await first_of(
                    life.actor.call("hold", keys, budget_bytes, keep_old),
                    watch_progress(member.id, life.actor, "moving experts", self._config.stall_timeout_s),
                )
                await self._fleet.measure(member.id)
            except MoesaicError as error:
                self._fleet.lose(member, error)

        async def while_alive(member: WorkerRecord) -> None:
            """Ray may take a minute to fail a call to a worker that was given up."""
            if life := self._fleet.lives.get(member.id):
                holding = asyncio.create_task(hold(member, life))
                await asyncio.wait([holding, life.task], return_when=asyncio.FIRST_COMPLETED)
                holding.result() if holding.done() else holding.cancel()

        await asyncio.gather(*map(while_alive, holders))

    async def _await_switch(self, version: int) -> None:
        """Of the attention workers that answer, and have an expert worker to switch to."""
        lives = self._fleet.lives

        def is_behind(life_id: str) -> bool:
            life = lives[life_id]
            return not life.is_silent and bool(life.measured.links) and life.measured.placement_version < version

        while behind := [own.id for own in self._ledger.pool(Role.ATTENTION) if own.address and is_behind(own.id)]:
            calls = [asyncio.wait_for(self._fleet.measure(name), _ANSWER_TIMEOUT_S) for name in behind]
            await asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(0.1)
