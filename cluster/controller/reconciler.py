"""The reconcile loop, which resizes groups and pools after every change, and tells processes what should be."""

from collections.abc import Collection
from typing import NoReturn

from moesaic.cluster.controller.group_supervisor import GroupSupervisor
from moesaic.cluster.controller.health import activity, cluster_status, suspects
from moesaic.cluster.controller.processes.interfaces import AttentionWorkerApi, RouterApi
from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Group, Pool, Worker
from moesaic.cluster.controller.worker_replacement import WorkerSupervisor
from moesaic.cluster.policies.groups import best_first
from moesaic.cluster.policies.worker_states import Event, State, resize
from moesaic.protos.admin_pb2 import StatusReply

_STATUS_RESTS = 5  # a large cluster's status is renewed only after this many times its `rest_s`


class Reconciler:
    """The task that brings the cluster towards its wanted size after each change. It leaves all waiting to others."""

    def __init__(self, state: ClusterState, groups: GroupSupervisor, workers: WorkerSupervisor) -> None:
        self._state = state
        self._groups = groups
        self._workers = workers
        self._status = StatusReply()
        self._status_due_s = 0.0
        self._answers: list[dict[int, str]] = []  # to the routers' orders, when that status was made

    async def run(self) -> NoReturn:
        state = self._state
        while True:
            if not state.is_taking_over:
                self.run_round()
            await state.changes.next(after_s=state.deployment.rest_s)

    def run_round(self) -> None:
        self._groups.resize()
        _resize_pools(self._state, self._workers)
        _tell_processes(self._state, self._recent_status())
        self._state.changes.notify()

    def _recent_status(self) -> StatusReply:
        """An order's answer always comes with a status that shows its effect."""
        answers = [router.saved_answers for router in self._state.routers]
        if now_s() >= self._status_due_s or answers != self._answers:
            self._status = cluster_status(self._state)
            self._status_due_s = now_s() + _STATUS_RESTS * self._state.deployment.rest_s
            self._answers = answers
        return self._status


def _resize_pools(state: ClusterState, supervisor: WorkerSupervisor) -> None:
    """Groups that serve get the free room first. While one pauses before a replacement, its room is kept for it."""
    deployment = state.deployment
    all_suspects = suspects(state, deployment.groups.values())
    capacity = state.free_capacity()
    serving = [worker for group in deployment.serving_groups if group.can_serve for worker in group.active_workers]
    are_others_healthy = not any(worker.id in all_suspects for worker in serving)
    is_room_kept = False
    for group in best_first(list(deployment.groups.values())):
        if group.is_draining:
            _drain(state, group, are_others_healthy)
            continue
        own_suspects = {worker.id for worker in group.active_workers if worker.id in all_suspects}
        for pool in group.pools:
            missing = _resize(state, group, pool, own_suspects)
            if group.can_serve or not is_room_kept:
                supervisor.start_missing(group, pool, missing, capacity)
            if missing and group.can_serve and now_s() < pool.next_start_s:
                is_room_kept = True


def _resize(state: ClusterState, group: Group, pool: Pool, own_suspects: Collection[str]) -> int:
    """Change the states of the pool's workers, and return how many new ones it needs."""
    is_healthy = not own_suspects
    for worker in pool.in_state(State.DRAINING):
        if _has_drained(state, group, worker) and is_healthy:
            worker.apply(Event.DRAINED)
    states = {worker.id: worker.state for worker in pool.active}
    target = pool.target
    standby = target.standby if state.has_started else 0
    if state.autoscaler != "off":
        standby = min(standby, max(target.max - target.wanted, 0))  # its maximum counts standby workers too
    replaceable = own_suspects if pool is group.attention else ()
    events, missing = resize(states, target.wanted, standby, is_healthy, replaceable)
    for worker in pool.active:
        if worker.id in events:
            worker.apply(events[worker.id])
    if not missing and pool.last_loss and not any(map(activity, pool.active)):
        pool.last_loss = ""
    return missing


def _drain(state: ClusterState, group: Group, are_others_healthy: bool) -> None:
    """Stop the attention workers of a group that is being removed, each once it is empty. Nothing is replaced."""
    for pool in group.pools:
        pool.without_node = 0
    for worker in group.attention.in_state(State.READY):
        worker.apply(Event.NOT_NEEDED)
    for worker in group.attention.in_state(State.DRAINING):
        if _has_drained(state, group, worker) and are_others_healthy:
            worker.apply(Event.DRAINED)
    for worker in group.attention.in_state(State.STARTING, State.STANDBY):
        worker.apply(Event.NOT_NEEDED)


def _has_drained(state: ClusterState, group: Group, worker: Worker) -> bool:
    if worker in group.experts.workers:
        return not worker.has_share and not group.is_moving
    if worker.draining_since_s is None:
        worker.draining_since_s = now_s()
    if now_s() > worker.draining_since_s + state.config.drain_timeout_s:  # its streams are resumed on other workers
        return True
    if not state.routers or any(slot.is_inherited for slot in state.router_slots):
        return False
    # An older report may not show jobs that the worker got while it was briefly in service.
    return all(
        router.report and router.report_current_at_s > worker.draining_since_s and not router.report.uses(worker.id)
        for router in state.routers
    )


def _tell_processes(state: ClusterState, status: StatusReply) -> None:
    """Each message has the whole of what should be, and never a change, so it can be repeated or skipped."""
    deployment = state.deployment
    attention = [worker for group in deployment.groups.values() for worker in group.attention.active]
    all_addresses = {worker.id: worker.address for worker in attention if worker.address}
    group_of = {worker.id: worker.layout.need.group for worker in attention if worker.address}
    serving = deployment.serving_groups
    ready = {group: [worker.id for worker in group.attention.in_state(State.READY)] for group in serving}
    for router, share in state.router_shares().items():
        addresses = all_addresses
        if len(share) < len(serving) and router.report:  # it keeps other groups' workers until it has no jobs there
            own = {group.number for group in share}
            used = router.report.in_service.union(name for name, jobs in router.report.open_jobs.items() if jobs)
            addresses = {name: address for name, address in addresses.items() if group_of[name] in own or name in used}
        in_service = [name for group in share for name in ready[group]]
        router.updates.set(RouterApi.set_workers, addresses, in_service, group_of)
        router.updates.set(RouterApi.show, status, router.saved_answers)
        router.updates.set(RouterApi.show_load, deployment.expert_rows)
    for group in deployment.groups.values():
        if group.is_placement_saved and not deployment.is_colocated:
            experts = group.expert_addresses()
            for worker in group.attention.active:
                worker.updates.set(AttentionWorkerApi.place, experts, group.placement)
