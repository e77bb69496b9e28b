"""Taking a rollout, and the deployments that it retires, one step further in each round of the reconcile loop."""

import logging

from moesaic.cluster.controller.processes.interfaces import RouterApi
from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.rollout import Phase, Rollout
from moesaic.cluster.policies.takeover import next_to_grow, next_to_shrink
from moesaic.cluster.policies.worker_states import Event, State
from moesaic.protos.contracts.settings import deployment_id
from moesaic.protos.process.logs import log_event, log_warning

logger = logging.getLogger(__name__)

NO_ROOM_FOR_BOTH = "even at their smallest, the nodes have no room for both it and what it replaces"
_IDLE_S = 3.0  # before a drained deployment stops, so that a stream that has just lost its router can still resume


def advance(state: ClusterState) -> None:
    """Take one step. Call it after the pools are resized, so that it knows which workers have found no room."""
    if rollout := state.rollout:
        _advance_rollout(state, rollout)
    for deployment in list(state.deployments.values()):
        if deployment.stage is Stage.DRAINING and _has_no_streams(state, deployment):
            deployment.enter(Stage.STOPPING)
        if deployment.stage is Stage.STOPPING:
            _stop(state, deployment)
        elif deployment.is_cramped and deployment.stage is Stage.SERVING and _is_alone(state, deployment):
            deployment.is_cramped = False
            for group in deployment.groups.values():
                group.has_old_budgets = True


def fail_rollout(state: ClusterState, reason: str) -> None:
    """End the running rollout, and put back all that it has changed."""
    if not (rollout := state.rollout):
        return
    if (new := state.deployments.get(rollout.number)) and new.stage is Stage.STARTING:
        retire(state, new)
    for number, sizes in rollout.full_sizes.items():
        if number != rollout.number and (old := state.deployments.get(number)):
            old.resize(sizes)
            old.has_yielded = old.has_yielded and not old.share
    rollout.phase = Phase.FAILED
    rollout.failure = reason
    log_warning(logger, "deployment failed", deployment=deployment_id(rollout.name, rollout.number), reason=reason)
    state.changes.notify()


def retire(state: ClusterState, deployment: Deployment) -> None:
    """Give its share to the others of its name, and let it finish what it has."""
    _set_share(state, deployment, 0.0)
    deployment.enter(Stage.DRAINING if deployment.has_served else Stage.STOPPING)


def _advance_rollout(state: ClusterState, rollout: Rollout) -> None:
    if rollout.phase is Phase.OPENING:
        return
    if not (new := state.deployments.get(rollout.number)):  # it was undeployed just after the switch
        rollout.phase = Phase.DONE
        return
    if rollout.phase is Phase.TAKING_OVER:
        _take_over(state, rollout, new)
    elif rollout.phase is Phase.STARTING and (new.stage is Stage.SERVING or _is_ready(state, new)):
        _switch(state, rollout, new)
    elif rollout.phase is Phase.SWITCHING and all(
        router.updates.is_delivered(RouterApi.set_traffic) for router in state.routers if router.report
    ):
        rollout.phase = Phase.DONE
        log_event(logger, "deployment serves", deployment=new.id, share=new.share)


def _switch(state: ClusterState, rollout: Rollout, new: Deployment) -> None:
    new.enter(Stage.SERVING)
    others = _siblings(state, new)
    _set_share(state, new, rollout.share if rollout.share and others else 1.0)
    for old in others:
        if not old.share:
            old.enter(Stage.DRAINING)
    rollout.phase = Phase.SWITCHING


def _take_over(state: ClusterState, rollout: Rollout, new: Deployment) -> None:
    """The new deployment grows by one worker at a time. Whenever that finds no room, an old one gives up a worker."""
    olds = _siblings(state, new)
    full = rollout.full_sizes[new.number]
    if _is_ready(state, new):
        if key := next_to_grow(new.sizes, full):
            _set_share(state, new, _attention_share(new, olds))
            new.resize({key: new.sizes[key] + 1})
        else:
            _switch(state, rollout, new)
        return
    is_room_coming = any(
        own.is_changing for own in state.deployments.values() if own.name == new.name and own is not new
    )
    if is_room_coming or not any(pool.without_node for pool in new.pools):
        return
    for old in olds:
        fewest = {target.key: target.fewest for target in old.targets}
        if key := next_to_shrink(old.sizes, rollout.full_sizes[old.number], fewest):
            old.resize({key: old.sizes[key] - 1})
            old.has_yielded = True
            log_event(logger, "making room", deployment=old.id, role=key, after=old.sizes[key], new=new.id)
            if new.share:
                _set_share(state, new, _attention_share(new, olds))
            return
    if new.share:  # the rest of its room comes when the old ones have drained
        new.resize(full)
        _switch(state, rollout, new)
    else:
        fail_rollout(state, NO_ROOM_FOR_BOTH)


def _attention_share(new: Deployment, olds: list[Deployment]) -> float:
    ready = sum(len(group.attention.in_state(State.READY)) for group in new.groups.values() if group.can_serve)
    return ready / max(ready + sum(old.attention.wanted * old.group_count.wanted for old in olds), 1)


def _is_ready(state: ClusterState, deployment: Deployment) -> bool:
    """Whether it has all its workers with their experts, and every router could send it requests."""
    groups = deployment.groups.values()
    if len(groups) < deployment.group_count.wanted or not all(group.can_serve for group in groups):
        return False
    has_experts = deployment.is_colocated or all(own.is_placement_current and not own.is_moving for own in groups)
    return has_experts and bool(state.routers) and state.is_reached(deployment)


def _siblings(state: ClusterState, deployment: Deployment) -> list[Deployment]:
    """The others that get requests under its name."""
    return [own for own in state.by_traffic if own.name == deployment.name and own is not deployment and own.share]


def _is_alone(state: ClusterState, deployment: Deployment) -> bool:
    return not any(own.name == deployment.name and own.number < deployment.number for own in state.deployments.values())


def _set_share(state: ClusterState, deployment: Deployment, share: float) -> None:
    """Set a deployment's share. The others with its name divide the rest in the same proportions as before."""
    others = _siblings(state, deployment)
    total = sum(own.share for own in others)
    for own in others:
        own.share = own.share / total * (1 - share)
    deployment.share = share
    deployment.has_served = deployment.has_served or share > 0


def _has_no_streams(state: ClusterState, deployment: Deployment) -> bool:
    """Whether a draining deployment is idle. There is no time limit, since streams cannot move to other weights."""
    if deployment.busy_at_s is None:
        deployment.busy_at_s = now_s()
    if any(slot.is_inherited for slot in state.router_slots) or not state.routers:
        deployment.busy_at_s = now_s()
    for router in state.routers:
        own = router.report.deployments.get(deployment.id) if router.report else None
        if not router.report or (own and own.open_requests):
            deployment.busy_at_s = now_s()
    if len(state.routers) < len(state.router_slots):  # its clients may be waiting to resume at its replacement
        deployment.lacked_router_s = min(now_s(), deployment.busy_at_s + state.config.drain_timeout_s)
    quiet_until_s = max(deployment.busy_at_s, deployment.lacked_router_s) + _IDLE_S
    return now_s() > quiet_until_s and all(router.report_current_at_s > quiet_until_s for router in state.routers)


def _stop(state: ClusterState, deployment: Deployment) -> None:
    for worker in deployment.active_workers:
        worker.apply(Event.LOST)
    if not any(pool.workers for pool in deployment.pools):
        del state.deployments[deployment.number]
        log_event(logger, "deployment removed", deployment=deployment.id)
