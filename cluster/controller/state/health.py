"""Which workers are suspect, and what `status` shows."""

import os
from collections.abc import Iterable, Iterator

from moesaic.cluster.controller.state.cluster import ClusterState, SlotStage
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Group, PoolTarget, Target, Worker
from moesaic.cluster.policies.worker_states import State
from moesaic.protos.admin_pb2 import (
    ControllerStatus,
    DeploymentStatus,
    Groups,
    GroupStatus,
    NodeStatus,
    PoolStatus,
    Rollout,
    Scaling,
    StatusReply,
    WorkerStatus,
)
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import deployment_id
from moesaic.protos.errors import MoesaicError


def suspects(state: ClusterState, groups: Iterable[Group]) -> dict[str, str]:
    """Return why each of these groups' suspect workers is suspect, by its id. The first reason found counts."""
    troubles: dict[str, str] = {}
    for router in state.routers:
        for name, trouble in router.report.troubles.items() if router.report else ():
            troubles.setdefault(name, f"{router.status.id} says: {trouble}")
    reasons: dict[str, str] = {}
    for group in groups:
        for worker in group.active_workers:
            if worker.is_silent:
                reasons[worker.id] = "it does not answer the controller"
            elif worker.id in troubles:
                reasons[worker.id] = troubles[worker.id]
        holders = {worker.id for worker in group.experts.active if worker.has_share and worker.address}
        for caller in group.callers_in(State.READY):
            if caller.measured.placement_version == group.placement.version:
                for name in holders.difference(caller.measured.links):
                    reasons.setdefault(name, f"{caller.id} has no link to it")
    return reasons


def may_shrink(state: ClusterState, groups: Iterable[Group]) -> bool:
    return not suspects(state, groups)


def activity(worker: Worker, is_group_waiting: bool = False) -> str:
    """Return what a worker does or waits for, as long as `status` shows it as starting."""
    if worker.state is State.STARTING:
        return worker.activity
    if worker.state is not State.READY:
        return ""
    if worker.layout.need.role == Role.EXPERT:
        return "" if worker.has_share else "loading a share of the experts"
    return "waiting for its group's experts" if is_group_waiting else ""


def describe_loss(name: str, error: MoesaicError) -> str:
    """Return one line for `status`. The log has the whole of a traceback."""
    first, *others = str(error).removeprefix(f"{name}: ").strip().split("\n")
    if first.startswith(f"{name} "):
        first = f"it{first.removeprefix(name)}"
    return " ".join([f"{name} was lost:", first, *others[-1:]])


def cluster_status(state: ClusterState) -> StatusReply:
    stopping = [own for own in state.deployments.values() if own.stage is Stage.STOPPING]
    deployments = [_deployment_status(own) for own in (*state.by_traffic, *stopping)]
    default = deployments[0]
    return StatusReply(
        workers=[worker for own in state.deployments.values() for worker in _worker_statuses(state, own)],
        scaling=default.scaling,
        routers=[slot.router.status for slot in state.router_slots if slot.router and slot.stage is SlotStage.SERVING],
        routers_to_replace=dict.fromkeys(
            slot.name for slot in state.router_slots if slot.is_outdated or slot.stage is not SlotStage.SERVING
        ),
        router_replacement_failure=state.replacement_failure,
        lost_routers={slot.name: slot.last_loss for slot in state.router_slots if slot.last_loss},
        controller=ControllerStatus(pid=os.getpid(), epoch=state.epoch),
        nodes=[NodeStatus(address=n.host, cpus=n.cpus, gpus=n.gpus, memory_bytes=n.memory_bytes) for n in state.nodes],
        experts_without_holder=default.experts_without_holder,
        groups=default.groups if default.HasField("groups") else None,
        deployments=deployments,
        rollouts=[
            Rollout(
                id=own.id,
                deployment=deployment_id(own.name, own.number),
                state="running" if own.is_running else own.phase.value,
                detail=own.phase.value if own.is_running else own.failure,
            )
            for own in state.rollouts
        ],
        losses=state.losses,
    )


def _deployment_status(deployment: Deployment) -> DeploymentStatus:
    groups = [_group_status(group) for group in deployment.groups.values()]
    serving = {group.number for group in deployment.serving_groups}
    return DeploymentStatus(
        id=deployment.id,
        name=deployment.name,
        source=deployment.settings.source,
        state=Stage.DRAINING if deployment.stage is Stage.STOPPING else deployment.stage,
        share=deployment.share,
        checkpoint=deployment.checkpoint,
        quantization=deployment.settings.quantization,
        max_model_len=deployment.settings.max_model_len,
        scaling=Scaling(
            autoscaler=deployment.autoscaler,
            pools={own.name: _pool_status(deployment, own) for own in deployment.pool_targets},
            offered_qps=deployment.offered_qps,
            target_qps=deployment.target_qps,
            decisions=deployment.decisions,
        ),
        experts_without_holder=sum(group.experts_without_holder for group in groups if group.number in serving),
        groups=Groups(count=_target_status(deployment.group_count), members=groups) if deployment.has_groups else None,
    )


def _target_status(target: Target) -> PoolStatus:
    return PoolStatus(**{name: getattr(target, name) for name in ("wanted", "min", "max", "grown", "shrunk", "reason")})


def _pool_status(deployment: Deployment, target: PoolTarget) -> PoolStatus:
    pools = [pool for pool in deployment.pools if pool.target is target]
    status = _target_status(target)
    status.standby = target.standby
    status.lost = target.lost
    if not deployment.is_cramped:  # or else it waits for the room of what it replaces, and not for a node
        status.without_node = sum(pool.without_node for pool in pools)
    status.last_loss = next((pool.last_loss for pool in pools if pool.last_loss), "")
    return status


def _group_status(group: Group) -> GroupStatus:
    answering = {worker.id for worker in group.experts.active if worker.address and not worker.is_silent}
    state = State.READY if group.can_serve else State.STARTING
    return GroupStatus(
        number=group.number,
        state=State.DRAINING if group.is_draining else state,
        experts_without_holder=group.placement.count_without_holder(answering),
    )


def _worker_statuses(state: ClusterState, deployment: Deployment) -> Iterator[WorkerStatus]:
    reasons = suspects(state, deployment.groups.values())
    serving = set(deployment.serving_groups)
    shows_group = deployment.has_groups
    for group in deployment.groups.values():
        for worker in group.active_workers:
            settings = worker.layout.settings
            doing = activity(worker, is_group_waiting=group not in serving)
            status = WorkerStatus(
                id=worker.id,
                deployment=deployment.id,
                role=worker.layout.need.role,
                group=group.number if shows_group else None,
                state=State.STARTING if doing else worker.state,
                activity=doing,
                node=settings.host,
                pid=worker.pid,
                device=settings.device,
                threads=settings.threads,
                numa=worker.binding,
                suspect=reasons.get(worker.id, ""),
            )
            status.MergeFrom(worker.measured)
            yield status
