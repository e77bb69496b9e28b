"""The reconcile loop, which resizes the pools after every change, and tells routers and workers what should be."""

from typing import NoReturn

from moesaic.cluster.controller.health import activity, cluster_status, may_shrink, suspicion
from moesaic.cluster.controller.processes.interfaces import AttentionWorkerApi, RouterApi
from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Pool, Worker
from moesaic.cluster.controller.worker_replacement import WorkerSupervisor
from moesaic.cluster.policies.worker_states import Event, State, resize


async def keep_reconciling(state: ClusterState, supervisor: WorkerSupervisor) -> NoReturn:
    """Bring the pools towards their wanted sizes after each change. Anything that can block is left to other tasks."""
    while True:
        if not state.is_taking_over:
            is_healthy = may_shrink(state)
            for pool in state.deployment.pools:
                supervisor.start_missing(pool, _resize(state, pool, is_healthy))
            _tell_processes(state)
            state.changes.notify()
        await state.changes.next()


def _resize(state: ClusterState, pool: Pool, is_healthy: bool) -> int:
    """Change the states of the pool's workers, and return how many new ones it needs."""
    for worker in pool.in_state(State.DRAINING):
        if _has_drained(state, pool, worker) and is_healthy:
            worker.apply(Event.DRAINED)
    states = {worker.id: worker.state for worker in pool.active}
    suspects = {worker.id for worker in state.deployment.attention.active if suspicion(state, worker)}
    standby = pool.standby if state.has_started else 0
    if state.autoscaler != "off":
        standby = min(standby, max(pool.max - pool.wanted, 0))  # its maximum counts standby workers too
    events, missing = resize(states, pool.wanted, standby, is_healthy, suspects)
    for worker in pool.active:
        if worker.id in events:
            worker.apply(events[worker.id])
    if not missing and not any(activity(state.deployment, worker) for worker in pool.active):
        pool.last_loss = ""
    return missing


def _has_drained(state: ClusterState, pool: Pool, worker: Worker) -> bool:
    if pool is state.deployment.experts:
        return not worker.has_share and not state.deployment.is_moving
    if worker.draining_since_s is None:
        worker.draining_since_s = now_s()
    if now_s() > worker.draining_since_s + state.config.drain_timeout_s:  # its streams are resumed on other workers
        return True
    if not state.routers or any(slot.is_inherited for slot in state.router_slots):
        return False
    return all(router.report and not router.report.uses(worker.id) for router in state.routers)


def _tell_processes(state: ClusterState) -> None:
    """Each message has the whole of what should be, and never a change, so it can be repeated or skipped."""
    deployment = state.deployment
    addresses = {worker.id: worker.address for worker in deployment.attention.active if worker.address}
    in_service = [worker.id for worker in deployment.attention.in_state(State.READY)]
    status = cluster_status(state)
    for router in state.routers:
        router.updates.set(RouterApi.set_workers, addresses, in_service)
        router.updates.set(RouterApi.show, status, router.saved_answers)
        router.updates.set(RouterApi.show_load, deployment.expert_rows)
    if deployment.is_placement_saved and not deployment.is_colocated:
        experts = deployment.expert_addresses()
        for worker in deployment.attention.active:
            worker.updates.set(AttentionWorkerApi.place, experts, deployment.placement)
