"""Adding groups, noting which of them can serve, and removing those that are no longer wanted."""

import asyncio
import logging

from moesaic.cluster.controller.expert_mover import ExpertMover
from moesaic.cluster.controller.processes.waits import first_of
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Stage
from moesaic.cluster.controller.state.groups import Group
from moesaic.cluster.controller.state.health import may_shrink
from moesaic.cluster.controller.state.store import StateStore
from moesaic.cluster.controller.worker_replacement import WorkerSupervisor
from moesaic.cluster.policies.groups import best_first
from moesaic.cluster.policies.worker_states import Event
from moesaic.protos.process.logs import log_event, log_warning

logger = logging.getLogger(__name__)


class GroupSupervisor:
    """The owner of one task for each group, which moves its experts for as long as it exists."""

    def __init__(
        self, state: ClusterState, store: StateStore, workers: WorkerSupervisor, tasks: asyncio.TaskGroup
    ) -> None:
        self._state = state
        self._deployment = workers.deployment
        self._store = store
        self._workers = workers
        self._tasks = tasks

    async def supervise(self, group: Group) -> None:
        if not self._deployment.is_colocated:
            is_gone = self._state.changes.until(
                lambda: group.number not in self._deployment.groups or self._deployment.stage is Stage.STOPPING
            )
            await first_of(ExpertMover(self._state, group, self._store, self._workers).run(), is_gone)

    def resize(self) -> None:
        """Bring the number of groups towards the wanted one. A group that drains is taken back before one is added."""
        deployment = self._deployment
        wanted = deployment.group_count.wanted
        for group in deployment.groups.values():
            self._note_experts(group)
        while len(deployment.groups) < wanted:
            self._tasks.create_task(self.supervise(deployment.add_group()))
        ranked = best_first(list(deployment.groups.values()))
        for group in ranked[:wanted]:
            group.is_draining = False
        if ranked[wanted:] and may_shrink(self._state, [group for group in ranked[:wanted] if group.can_serve]):
            for group in ranked[wanted:]:
                self._remove(group)

    def _note_experts(self, group: Group) -> None:
        if self._deployment.is_colocated:
            return
        had_experts = group.has_experts
        if not any(worker.has_share for worker in group.experts.active):
            group.has_experts = False
        elif not had_experts:
            group.has_experts = group.experts.is_complete and group.is_placement_current and not group.is_moving
        if group.has_experts != had_experts and self._deployment.has_groups and not group.is_draining:
            if group.has_experts:
                log_event(logger, "group has loaded its experts", group=group.number)
            else:
                log_warning(logger, "group has lost its experts", group=group.number)

    def _remove(self, group: Group) -> None:
        """Take the next step. The reconcile loop drains the attention workers, and the others stay until then."""
        group.is_draining = True
        if group.attention.workers or group.prefill.workers:
            return
        for worker in group.active_workers:
            worker.apply(Event.LOST)
        if not (group.experts.workers or group.encoder.workers):
            del self._deployment.groups[group.number]
            log_event(logger, "group removed", group=group.number)
