"""Setting the sizes of the pools and the number of groups from the load."""

import asyncio
from collections.abc import Collection
from weakref import WeakKeyDictionary

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.controller.orders.sizes import set_size
from moesaic.cluster.controller.processes.interfaces import RouterApi
from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.controller.state.cluster import ClusterState, ServingRouter
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Group, Target
from moesaic.cluster.controller.state.health import suspects
from moesaic.cluster.policies.autoscaler import AttentionScaler, EncoderScaler, ExpertScaler, PrefillScaler, Traffic
from moesaic.cluster.policies.groups import Need, size_groups, total_bounds
from moesaic.cluster.policies.worker_states import State
from moesaic.protos.contracts.kv_blocks import kv_usage
from moesaic.protos.contracts.router_report import DeploymentReport, RouterReport

_ROUND_S = 0.2
_ROUND_RESTS = 5  # times `rest_s`, where that is longer
_REPORT_TIMEOUT_S = 1.0


async def keep_autoscaling(state: ClusterState, deployment: Deployment) -> None:
    """Measure the load, and size the pools and groups for it. While paused, it measures but changes no size."""
    attention: Target = deployment.attention
    experts = deployment.experts
    groups = deployment.group_count
    config = deployment.config.autoscale
    meter = _TrafficMeter(state, deployment)
    by_traffic = AttentionScaler(or_auto(config.attention.target_qps, None), config.max_queue_s, config.down_after_s)
    by_busy_time = ExpertScaler(config.down_after_s)
    by_prompt_tokens = PrefillScaler(config.down_after_s)
    by_encoding_time = EncoderScaler(config.down_after_s)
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
        if (prefill := deployment.prefill).most:
            bounds = total_bounds(prefill, groups)
            totals[prefill] = by_prompt_tokens.decide(now_s(), deployment.prefill_totals, bounds, is_healthy)
        if (encoder := deployment.encoder).most:
            busy_s = encoder.busy_s if is_healthy and all(group.encoder.is_complete for group in serving) else None
            totals[encoder] = by_encoding_time.decide(now_s(), busy_s, total_bounds(encoder, groups), is_healthy)
        deployment.offered_qps = by_traffic.offered_qps
        deployment.target_qps = by_traffic.target_qps or 0
        if (
            deployment.autoscaler == "on"
            and deployment.stage is Stage.SERVING
            and not state.is_sized_by_rollout(deployment)
        ):
            needs = [Need(target, total, _fewest_ready(serving, target)) for target, total in totals.items()]
            count, sizes = size_groups(needs, groups, len(serving))
            for target, decision in zip([*totals, groups], [*sizes, count], strict=True):
                set_size(deployment, target, decision)
        state.changes.notify()
        await asyncio.sleep(max(_ROUND_S, _ROUND_RESTS * state.rest_s))


class _TrafficMeter:
    """A counter of one deployment's requests at all routers, which goes on when a router is replaced."""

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
