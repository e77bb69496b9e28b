"""Bringing each pool towards its wanted size: which workers serve, stand by, drain or stop, and how many must start."""

from collections.abc import Collection

from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Group, Pool, Worker
from moesaic.cluster.controller.state.health import activity, suspects
from moesaic.cluster.controller.worker_replacement import WorkerSupervisor
from moesaic.cluster.policies.groups import best_first
from moesaic.cluster.policies.numa_balance import better_placed, most_needed_first
from moesaic.cluster.policies.worker_states import Event, State, resize

_HAND_OVER_S = 10.0  # for other workers to pull the blocks of a draining worker's last streams
_ENCODER_QUIET_S = 3.0  # for a draining encoder worker's callers to hear of it, and for it to be measured again


def resize_pools(state: ClusterState, supervisor: WorkerSupervisor) -> None:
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
    if state.overdue_s(worker) > _HAND_OVER_S:  # its streams are then resumed like those of a worker that is lost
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
