"""Which workers are suspect, and what `status` shows."""

import os

from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Pool, Worker
from moesaic.cluster.policies.worker_states import State
from moesaic.protos.admin_pb2 import ControllerStatus, NodeStatus, PoolStatus, Scaling, StatusReply, WorkerStatus
from moesaic.protos.errors import MoesaicError


def suspicion(state: ClusterState, worker: Worker) -> str:
    """Return why the worker is suspect, or "" if it is not."""
    if worker.is_silent:
        return "it does not answer the controller"
    for router in state.routers:
        if router.report and worker.id in router.report.troubles:
            return f"{router.status.id} says: {router.report.troubles[worker.id]}"
    if worker.has_share and worker.address:
        for caller in state.deployment.attention.in_state(State.READY):
            has_switched = caller.measured.placement_version == state.deployment.placement.version
            if has_switched and worker.id not in caller.measured.links:
                return f"{caller.id} has no link to it"
    return ""


def may_shrink(state: ClusterState) -> bool:
    return not any(suspicion(state, worker) for worker in state.deployment.active_workers)


def activity(deployment: Deployment, worker: Worker) -> str:
    """Return what a worker does or waits for, as long as `status` shows it as starting."""
    if worker.state is State.STARTING:
        return worker.activity
    if worker.state is State.READY and not worker.has_share and deployment.pool_of(worker) is deployment.experts:
        return "loading a share of the experts"
    return ""


def describe_loss(name: str, error: MoesaicError) -> str:
    """Return one line for `status`. The log has the whole of a traceback."""
    first, *others = str(error).removeprefix(f"{name}: ").strip().split("\n")
    if first.startswith(f"{name} "):
        first = f"it{first.removeprefix(name)}"
    return " ".join([f"{name} was lost:", first, *others[-1:]])


def cluster_status(state: ClusterState) -> StatusReply:
    return StatusReply(
        workers=[_worker_status(state, worker) for worker in state.deployment.active_workers],
        scaling=Scaling(
            autoscaler=state.autoscaler,
            pools={pool.role: _pool_status(pool) for pool in state.deployment.pools},
            offered_qps=state.offered_qps,
            target_qps=state.target_qps,
            decisions=state.decisions,
        ),
        routers=[router.status for router in state.routers],
        lost_routers={slot.name: slot.last_loss for slot in state.router_slots if slot.last_loss},
        controller=ControllerStatus(pid=os.getpid(), epoch=state.epoch),
        nodes=[NodeStatus(address=n.host, cpus=n.cpus, gpus=n.gpus, memory_bytes=n.memory_bytes) for n in state.nodes],
        experts_without_holder=_experts_without_holder(state.deployment),
    )


def _pool_status(pool: Pool) -> PoolStatus:
    return PoolStatus(**{name: getattr(pool, name) for name in PoolStatus.DESCRIPTOR.fields_by_name})


def _worker_status(state: ClusterState, worker: Worker) -> WorkerStatus:
    settings = worker.layout.settings
    doing = activity(state.deployment, worker)
    status = WorkerStatus(
        id=worker.id,
        role=worker.layout.need.role,
        state=State.STARTING if doing else worker.state,
        activity=doing,
        node=settings.host,
        pid=worker.pid,
        device=settings.device,
        threads=settings.threads,
        suspect=suspicion(state, worker),
    )
    status.MergeFrom(worker.measured)
    return status


def _experts_without_holder(deployment: Deployment) -> int:
    answering = {worker.id for worker in deployment.experts.active if worker.address and not worker.is_silent}
    if answering >= deployment.placement.worker_ids:
        return 0
    return len([own for layer in deployment.placement.holders for own in layer if answering.isdisjoint(own)])
