"""Setting the sizes of the pools and the number of groups, from operators' orders and from the autoscaler."""

import asyncio
import logging
import time
from collections.abc import Collection
from weakref import WeakKeyDictionary

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.controller.health import suspects
from moesaic.cluster.controller.processes.interfaces import RouterApi
from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.controller.rollouts.orders import deploy, find_deployment, undeploy
from moesaic.cluster.controller.state.cluster import ClusterState, ServingRouter
from moesaic.cluster.controller.state.deployment import Deployment, Group, Stage, Target
from moesaic.cluster.policies.autoscaler import AttentionScaler, Decision, ExpertScaler, Traffic
from moesaic.cluster.policies.groups import Need, size_groups, total_bounds
from moesaic.cluster.policies.worker_states import State
from moesaic.protos import admin_pb2
from moesaic.protos.contracts.kv_blocks import kv_usage
from moesaic.protos.contracts.router_report import AdminRequest, DeploymentReport, RouterReport
from moesaic.protos.contracts.settings import MAX_WORKERS
from moesaic.protos.errors import ConfigError, InvalidRequestError
from moesaic.protos.process.logs import log_event

logger = logging.getLogger(__name__)

_KEPT_DECISIONS = 20
_ROUND_S = 0.2
_ROUND_RESTS = 5  # times `rest_s`, where that is longer
_REPORT_TIMEOUT_S = 1.0


def answer_order(state: ClusterState, order: AdminRequest) -> str:
    """Carry out an order and return "", or change nothing and return why it is refused."""
    given = {field.name: value for field, value in order.ListFields() if field.name != "deployment"}
    try:
        if isinstance(order, admin_pb2.ScaleRequest):
            _scale(_resizable(state, order.deployment), given)
        elif isinstance(order, admin_pb2.AutoscaleRequest):
            _configure_autoscaler(_resizable(state, order.deployment), given)
        elif isinstance(order, admin_pb2.DeployRequest):
            deploy(state, order)
        elif isinstance(order, admin_pb2.UndeployRequest):
            undeploy(state, order)
        elif isinstance(order, admin_pb2.ReloadRequest):
            return "this cluster cannot reload"
        else:
            state.is_stopping = True
    except (InvalidRequestError, ConfigError) as error:
        return str(error)
    return ""


def _resizable(state: ClusterState, given: str) -> Deployment:
    deployment = find_deployment(state, given)
    if state.is_in_takeover(deployment):
        raise InvalidRequestError(f"{deployment.id} is being resized by a rollout: wait until that has ended")
    return deployment


def _scale(deployment: Deployment, given: dict[str, int]) -> None:
    targets = [target for target in deployment.targets if target.key in given]
    if not targets:
        raise InvalidRequestError("give a size for the attention pool or the expert pool, or a number of groups")
    if deployment.autoscaler == "on":
        raise InvalidRequestError("the autoscaler sets the sizes: change its bounds, or pause it first")
    for target in targets:
        _check_size(deployment, target, target.key, given[target.key])
    for target in targets:
        _set_size(deployment, target, Decision(given[target.key], "an operator asked for it"))


def _configure_autoscaler(deployment: Deployment, given: dict[str, int]) -> None:
    if deployment.autoscaler == "off" and given.keys() - {"attention_standby"}:
        raise InvalidRequestError("this deployment has no autoscaler: start it with autoscale.enabled")
    if not 0 <= given.get("attention_standby", 0) <= MAX_WORKERS:
        raise InvalidRequestError(f"attention_standby must be from 0 to {MAX_WORKERS}")
    bounds = {}
    for target in deployment.targets:
        fields = [field for field in (f"{target.key}_min", f"{target.key}_max") if field in given]
        for field in fields:
            _check_size(deployment, target, field, given[field])
        least = given.get(f"{target.key}_min", target.min)
        most = given.get(f"{target.key}_max", target.max)
        if fields and least > most:
            raise InvalidRequestError(f"{target.key}_min would be {least}, which is above its max of {most}")
        bounds[target] = least, most
    for target in deployment.targets:
        target.min, target.max = bounds[target]
    deployment.attention.standby = given.get("attention_standby", deployment.attention.standby)
    if "paused" in given:
        deployment.autoscaler = "paused" if given["paused"] else "on"


def _check_size(deployment: Deployment, target: Target, field: str, size: int) -> None:
    if not target.wanted and not deployment.settings.has_experts:
        raise InvalidRequestError("this is a dense model, which has no experts, so there is no expert pool to resize")
    if not target.wanted:
        raise InvalidRequestError("the experts are colocated (experts.workers is 0), so they have no pool to resize")
    if not target.fewest <= size <= target.most:
        why = f" ({target.key}.copies)" if target.fewest > 1 else ""
        raise InvalidRequestError(f"{field} must be from {target.fewest}{why} to {target.most}, not {size}")


def _set_size(deployment: Deployment, target: Target, decision: Decision) -> None:
    target.reason = decision.reason
    if decision.workers == target.wanted:
        return
    if decision.workers > target.wanted:
        target.grown += 1
    else:
        target.shrunk += 1
    change = admin_pb2.Decision(
        time_s=time.time(), role=target.name, before=target.wanted, after=decision.workers, reason=decision.reason
    )
    target.wanted = decision.workers
    deployment.decisions = [*deployment.decisions, change][-_KEPT_DECISIONS:]
    sizes = {"before": change.before, "after": change.after}
    log_event(logger, "pool resized", deployment=deployment.id, role=target.name, **sizes, reason=change.reason)


async def keep_autoscaling(state: ClusterState, deployment: Deployment) -> None:
    """Measure the load, and size the pools and groups for it. While paused, it measures but changes no size."""
    attention, experts, groups = deployment.targets
    config = deployment.config.autoscale
    meter = _TrafficMeter(state, deployment)
    by_traffic = AttentionScaler(or_auto(config.attention.target_qps, None), config.max_queue_s, config.down_after_s)
    by_busy_time = ExpertScaler(config.down_after_s)
    await state.changes.until(lambda: state.has_started and not state.is_taking_over and deployment.has_served)
    while not state.is_stopping:
        traffic = await meter.measure()
        serving = deployment.serving_groups
        own_suspects = suspects(state, serving)
        is_healthy = not own_suspects
        totals = {attention: by_traffic.decide(now_s(), traffic, total_bounds(attention, groups), is_healthy)}
        if experts.wanted:
            is_measured = all(_are_experts_steady(group, own_suspects) for group in serving)
            busy_s = deployment.experts.busy_s if is_measured else None
            totals[experts] = by_busy_time.decide(now_s(), busy_s, total_bounds(experts, groups), is_healthy)
        deployment.offered_qps = by_traffic.offered_qps
        deployment.target_qps = by_traffic.target_qps or 0
        if deployment.autoscaler == "on" and deployment.stage is Stage.SERVING and not state.is_in_takeover(deployment):
            needs = [Need(target, total, _fewest_ready(serving, target)) for target, total in totals.items()]
            count, sizes = size_groups(needs, groups, len(serving))
            for target, decision in zip([*totals, groups], [*sizes, count], strict=True):
                _set_size(deployment, target, decision)
        state.changes.notify()
        await asyncio.sleep(max(_ROUND_S, _ROUND_RESTS * state.rest_s))


class _TrafficMeter:
    """It adds up one deployment's requests at all routers, across their replacements."""

    def __init__(self, state: ClusterState, deployment: Deployment) -> None:
        self._state = state
        self._deployment = deployment
        self._offered = self._finished = 0
        self._counted: WeakKeyDictionary[ServingRouter, DeploymentReport] = WeakKeyDictionary()

    async def measure(self) -> Traffic | None:
        """Return None if any router's figures are missing. A router that is known to be silent is not asked."""
        asked = [router for router in self._state.routers if router.report]
        polls = [asyncio.wait_for(router.process.call(RouterApi.poll, 0, None), _REPORT_TIMEOUT_S) for router in asked]
        loads = []
        for router, report in zip(asked, await asyncio.gather(*polls, return_exceptions=True), strict=True):
            if isinstance(report, RouterReport) and (own := report.deployments.get(self._deployment.id)):
                before = self._counted.get(router, own)
                self._offered += own.offered - before.offered
                self._finished += own.finished - before.finished
                self._counted[router] = own
                loads.append(own.load)
        if not loads or len(loads) < len(self._state.routers):
            return None
        serving = sum(len(group.attention.in_state(State.READY)) for group in self._deployment.serving_groups)
        queued_s = max(load.queued_s for load in loads)
        return Traffic(self._offered, self._finished, queued_s, max(map(kv_usage, loads)), serving)


def _fewest_ready(groups: list[Group], target: Target) -> int:
    return min(len(pool.in_state(State.READY)) for group in groups for pool in group.pools if pool.target is target)


def _are_experts_steady(group: Group, own_suspects: Collection[str]) -> bool:
    """Whether exactly the wanted expert workers serve and report, and no experts are moving."""
    workers = group.experts.active
    are_well = all(worker.has_share and worker.id not in own_suspects for worker in workers)
    is_settled = group.is_placement_current and not group.is_moving
    return is_settled and are_well and len(workers) == group.experts.target.wanted
