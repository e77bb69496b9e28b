"""The reconcile loop, which resizes groups and pools after every change, and tells processes what should be."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, NoReturn

from moesaic.cluster.config.printing import as_yaml
from moesaic.cluster.controller.expert_mover import keep_counting_rows
from moesaic.cluster.controller.group_supervisor import GroupSupervisor
from moesaic.cluster.controller.health import activity, cluster_status, suspects
from moesaic.cluster.controller.launcher import Launcher
from moesaic.cluster.controller.orders.running_config import running_config
from moesaic.cluster.controller.processes.interfaces import AttentionWorkerApi, RouterApi
from moesaic.cluster.controller.processes.waits import first_of, now_s
from moesaic.cluster.controller.rollouts.progress import advance
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Group, Pool, Worker
from moesaic.cluster.controller.target_sizes import keep_autoscaling
from moesaic.cluster.controller.worker_replacement import WorkerSupervisor
from moesaic.cluster.controller.worker_startup import WorkerStartup
from moesaic.cluster.policies.groups import best_first
from moesaic.cluster.policies.numa_balance import better_placed, most_needed_first
from moesaic.cluster.policies.worker_states import Event, State, resize
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.contracts.settings import Traffic
from moesaic.protos.errors import MoesaicError
from moesaic.protos.worker_pb2 import Vocabulary

_HAND_OVER_S = 10.0  # for other workers to pull the blocks of a draining worker's last streams
_ENCODER_QUIET_S = 3.0  # for a draining encoder worker's callers to hear of it, and for it to be measured again
_STATUS_RESTS = 5  # a large cluster's status is renewed only after this many times its `rest_s`


class _Supervisors(NamedTuple):
    """One deployment's supervisors."""

    workers: WorkerSupervisor
    groups: GroupSupervisor


class Reconciler:
    """The task that brings the cluster towards its wanted size after each change. It leaves all waiting to others."""

    def __init__(
        self,
        state: ClusterState,
        launcher: Launcher,
        fetch_vocabulary: Callable[[Deployment], Awaitable[Vocabulary]],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._state = state
        self._launcher = launcher
        self._fetch_vocabulary = fetch_vocabulary
        self._tasks = tasks
        self._supervisors: dict[Deployment, _Supervisors] = {}
        self._status = StatusReply()
        self._status_due_s = 0.0
        self._config_yaml = ""
        self._config_basis: object = None
        self._answers: list[dict[int, str]] = []  # to the routers' orders, when that status was made

    async def run(self) -> NoReturn:
        state = self._state
        while True:
            if not state.is_taking_over:
                self.run_round()
            await state.changes.next(after_s=state.rest_s)

    def run_round(self) -> None:
        state = self._state
        self.supervise_deployments()
        for deployment in state.by_traffic:  # so that those which serve get the free room first
            supervisors = self._supervisors[deployment]
            supervisors.groups.resize()
            _resize_pools(state, supervisors.workers)
        advance(state)
        _tell_routers(state, self._recent_status(), self._recent_config())
        _tell_attention_workers(state)
        _tell_of_encoders(state)
        state.changes.notify()

    def supervise_deployments(self) -> None:
        """Start the tasks of each deployment that has none yet. They end when it is removed."""
        deployments = self._state.deployments.values()
        self._supervisors = {own: self._supervisors.get(own) or self._supervise(own) for own in deployments}

    def give_up(self, worker: Worker, error: MoesaicError) -> None:
        for deployment, supervisors in self._supervisors.items():
            if worker in deployment.active_workers:
                supervisors.workers.give_up(worker, error)

    def _supervise(self, deployment: Deployment) -> _Supervisors:
        state = self._state
        tasks = self._tasks
        workers = WorkerSupervisor(WorkerStartup(state, deployment, self._launcher, self._fetch_vocabulary), tasks)
        groups = GroupSupervisor(state, self._launcher.store, workers, tasks)
        for pool in deployment.pools:
            for worker in pool.workers:
                tasks.create_task(workers.supervise(worker))
        for group in deployment.groups.values():
            tasks.create_task(groups.supervise(group))
        for task in (keep_counting_rows, *([keep_autoscaling] if deployment.config.autoscale.enabled else [])):
            is_stopping = state.changes.until(lambda: deployment.stage is Stage.STOPPING)
            tasks.create_task(first_of(task(state, deployment), is_stopping))
        return _Supervisors(workers, groups)

    def _recent_status(self) -> StatusReply:
        """An order's answer always comes with a status that shows its effect."""
        answers = [router.saved_answers for router in self._state.routers]
        if now_s() >= self._status_due_s or answers != self._answers:
            self._status = cluster_status(self._state)
            self._status_due_s = now_s() + _STATUS_RESTS * self._state.rest_s
            self._answers = answers
        return self._status

    def _recent_config(self) -> str:
        state = self._state
        basis = [
            state.router_settings.version,
            [(own.id, own.share, own.attention.standby) for own in state.by_traffic],
            [(target.wanted, target.min, target.max) for own in state.by_traffic for target in own.targets],
        ]
        if basis != self._config_basis:
            self._config_yaml = as_yaml(running_config(state))
            self._config_basis = basis
        return self._config_yaml


def _resize_pools(state: ClusterState, supervisor: WorkerSupervisor) -> None:
    """Groups that serve get the free room first. While one pauses before a replacement, its room is kept for it."""
    deployment = supervisor.deployment
    all_suspects = suspects(state, deployment.groups.values())
    capacity = state.free_capacity(deployment)
    serving = [worker for group in deployment.serving_groups if group.can_serve for worker in group.active_workers]
    are_others_healthy = not any(worker.id in all_suspects for worker in serving)
    is_room_kept = False
    for group in best_first(list(deployment.groups.values())):
        if group.is_draining:
            _drain(state, group, are_others_healthy)
            continue
        own_suspects = {worker.id for worker in group.active_workers if worker.id in all_suspects}
        for pool in group.pools:
            missing = _resize(state, deployment, group, pool, own_suspects)
            if group.can_serve or not is_room_kept:
                supervisor.start_missing(group, pool, missing, capacity)
            if missing and group.can_serve and now_s() < pool.next_start_s:
                is_room_kept = True


def _resize(
    state: ClusterState, deployment: Deployment, group: Group, pool: Pool, own_suspects: Collection[str]
) -> int:
    """Change the states of the pool's workers, and return how many new ones it needs."""
    is_healthy = not own_suspects
    for worker in pool.in_state(State.DRAINING):
        if _has_drained(state, group, worker) and is_healthy:
            worker.apply(Event.DRAINED)
    small = [] if deployment.is_cramped else [own for own in pool.active if own.layout.small_kv_cache_bytes]
    states = {worker.id: worker.state for worker in pool.active if worker not in small}
    target = pool.target
    is_settled = state.has_started and deployment.stage is Stage.SERVING and not state.is_sized_by_rollout(deployment)
    standby = target.standby if is_settled and not deployment.is_cramped else 0
    if deployment.autoscaler != "off":
        standby = min(standby, max(target.max - target.wanted, 0))  # its maximum counts standby workers too
    if any(worker.place for worker in pool.active):
        states = _balance(deployment, pool, states, may_swap=bool(standby) and is_healthy)
    replaceable = own_suspects if pool is not group.experts else ()
    events, missing = resize(states, target.wanted, standby, is_healthy, replaceable)
    for worker in pool.active:
        if worker.id in events:
            worker.apply(events[worker.id])
    if small and is_healthy:
        _retire_small(pool, small)
    if not missing and pool.last_loss and not any(map(activity, pool.active)):
        pool.last_loss = ""
    return missing


def _balance(deployment: Deployment, pool: Pool, states: dict[str, State], may_swap: bool) -> dict[str, State]:
    """Order the workers so that those which stay are spread over the NUMA nodes.

    A standby worker on an emptier NUMA node is put in service. The pool is then too large, and drains a crowded one.
    """
    workers = {worker.id: worker for worker in pool.active if worker.id in states}
    places = {name: worker.place for name, worker in workers.items() if worker.place}
    other_pools = [own for own in deployment.pools if own.role is pool.role and own is not pool]
    taken = [worker.place for own in other_pools for worker in own.in_state(State.READY)]
    is_settled = len(pool.in_state(State.READY)) == pool.target.wanted
    if may_swap and is_settled and (name := better_placed(states, places, taken)):
        workers[name].apply(Event.NEEDED)
        states = states | {name: State.READY}
    return most_needed_first(states, places, taken)


def _retire_small(pool: Pool, small: list[Worker]) -> None:
    """Remove workers that started with too little memory, one at a time: once replaced, or to make room for that."""
    for worker in small:
        if worker.state in (State.STARTING, State.STANDBY):
            worker.apply(Event.NOT_NEEDED)
    ready = len(pool.in_state(State.READY))
    makes_room = pool.without_node and ready > 1 and ready == len(pool.workers)
    if (ready > pool.target.wanted or makes_room) and small[-1].state is State.READY:
        small[-1].apply(Event.NOT_NEEDED)


def _drain(state: ClusterState, group: Group, are_others_healthy: bool) -> None:
    """Stop the callers of a group that is being removed, each once it is empty. Nothing is replaced."""
    for pool in group.pools:
        pool.without_node = 0
    for worker in group.callers_in(State.READY):
        worker.apply(Event.NOT_NEEDED)
    for worker in group.callers_in(State.DRAINING):
        if _has_drained(state, group, worker) and are_others_healthy:
            worker.apply(Event.DRAINED)
    for worker in group.callers_in(State.STARTING, State.STANDBY):
        worker.apply(Event.NOT_NEEDED)


def _has_drained(state: ClusterState, group: Group, worker: Worker) -> bool:
    if worker in group.experts.workers:
        return not worker.has_share and not group.is_moving
    if worker.draining_since_s is None:
        worker.draining_since_s = now_s()
    if _overdue_s(state, worker) > _HAND_OVER_S:  # its streams are then resumed like those of a worker that is lost
        return True
    if worker in group.encoder.workers:  # an image that it still has would only be encoded again
        return now_s() > worker.draining_since_s + _ENCODER_QUIET_S and not worker.measured.encoder.open_images
    if not state.routers or any(slot.is_inherited for slot in state.router_slots):
        return False
    # An older report may not show jobs that the worker got while it was briefly in service.
    return all(
        router.report and router.report_current_at_s > worker.draining_since_s and not router.report.uses(worker.id)
        for router in state.routers
    )


def _overdue_s(state: ClusterState, worker: Worker) -> float:
    """How long a draining worker is past `drain_timeout_s`. Routers then move its streams, and their blocks follow."""
    since_s = worker.draining_since_s
    return -1.0 if since_s is None else now_s() - since_s - state.config.drain_timeout_s


def _tell_routers(state: ClusterState, status: StatusReply, config_yaml: str) -> None:
    """Each message has the whole of what should be, and never a change, so it can be repeated or skipped."""
    deployments = state.by_traffic
    places = {own.name: place for place, own in reversed(list(enumerate(deployments)))}
    newest_first = sorted(deployments, key=lambda own: (places[own.name], -own.number))
    traffic = [Traffic(own.id, own.name, own.share) for own in newest_first if own.has_served]
    attention = {
        worker: (own, group)
        for own in deployments
        for group in own.groups.values()
        for worker in group.callers
        if worker.address
    }
    all_addresses = {worker.id: worker.address for worker in attention if worker.address}
    group_of = {worker.id: group.number for worker, (_, group) in attention.items()}
    owners = {worker.id: own.id for worker, (own, _) in attention.items()}
    serving = [group for own in deployments for group in own.serving_groups]
    ready = {group: [worker.id for worker in group.callers_in(State.READY)] for group in serving}
    shares = [state.router_shares(own) for own in deployments]
    overdue = [worker.id for worker in attention if worker.state is State.DRAINING and _overdue_s(state, worker) > 0]
    for router in state.routers:
        share = [group for own in shares for group in own[router]]
        addresses = all_addresses
        if len(share) < len(serving) and router.report:  # it keeps other groups' workers until it has no jobs there
            kept = {worker.id for group in share for worker in group.callers}
            kept |= router.report.in_service.union(name for name, jobs in router.report.open_jobs.items() if jobs)
            addresses = {name: address for name, address in addresses.items() if name in kept}
        in_service = [name for group in share for name in ready[group]]
        expected = [own for own in traffic if own.share or own.id not in router.retry_at_s]
        router.updates.set(RouterApi.set_traffic, expected)
        router.updates.set(RouterApi.set_workers, addresses, in_service, group_of, owners)
        router.updates.set(RouterApi.hand_over, overdue)
        router.updates.set(RouterApi.show_config, config_yaml)
        router.updates.set(RouterApi.show, status, router.saved_answers)
        router.updates.set(RouterApi.show_load, deployments[0].expert_rows)


def _tell_attention_workers(state: ClusterState) -> None:
    for group in (group for own in state.by_traffic if not own.is_colocated for group in own.groups.values()):
        if group.is_placement_saved:
            experts = group.expert_addresses()
            for worker in group.callers:
                worker.updates.set(AttentionWorkerApi.place, experts, group.placement)


def _tell_of_encoders(state: ClusterState) -> None:
    """A group that has no encoder worker in service uses those of the others."""
    for deployment in (own for own in state.by_traffic if own.encoder.most):
        addresses = {group: group.encoder_addresses() for group in deployment.groups.values()}
        everyone = {name: address for own in addresses.values() for name, address in own.items()}
        for group, own in addresses.items():
            for worker in group.callers:
                worker.updates.set(AttentionWorkerApi.use_encoders, own or everyone)
