"""Setting the sizes that the pools should have, from operators' orders and from the autoscaler."""

import asyncio
import logging
import time

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.controller.health import may_shrink, suspicion
from moesaic.cluster.controller.processes.interfaces import RouterApi
from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Pool
from moesaic.cluster.policies.autoscaler import AttentionScaler, Decision, ExpertScaler, Traffic
from moesaic.cluster.policies.worker_states import State
from moesaic.protos import admin_pb2
from moesaic.protos.contracts.kv_blocks import kv_usage
from moesaic.protos.contracts.router_report import AdminRequest, RouterReport
from moesaic.protos.contracts.settings import MAX_WORKERS
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.process.logs import log_event

logger = logging.getLogger(__name__)

_KEPT_DECISIONS = 20
_ROUND_S = 0.2
_REPORT_TIMEOUT_S = 1.0


def answer_order(state: ClusterState, order: AdminRequest) -> str:
    """Carry out an order and return "", or change nothing and return why it is refused."""
    given = {field.name: value for field, value in order.ListFields()}
    try:
        if isinstance(order, admin_pb2.ScaleRequest):
            _scale(state, given)
        elif isinstance(order, admin_pb2.AutoscaleRequest):
            _configure_autoscaler(state, given)
        else:
            state.is_stopping = True
    except InvalidRequestError as error:
        return str(error)
    return ""


def _scale(state: ClusterState, given: dict[str, int]) -> None:
    pools = [pool for pool in state.deployment.pools if pool.role.key in given]
    if not pools:
        raise InvalidRequestError("give a size for the attention pool, the expert pool or both")
    if state.autoscaler == "on":
        raise InvalidRequestError("the autoscaler sets the sizes: change its bounds, or pause it first")
    for pool in pools:
        _check_size(pool, pool.role.key, given[pool.role.key])
    for pool in pools:
        _set_size(state, pool, Decision(given[pool.role.key], "an operator asked for it"))


def _configure_autoscaler(state: ClusterState, given: dict[str, int]) -> None:
    if state.autoscaler == "off" and given.keys() - {"attention_standby"}:
        raise InvalidRequestError("this cluster has no autoscaler: start it with autoscale.enabled")
    if not 0 <= given.get("attention_standby", 0) <= MAX_WORKERS:
        raise InvalidRequestError(f"attention_standby must be from 0 to {MAX_WORKERS}")
    bounds = {}
    for pool in state.deployment.pools:
        fields = [field for field in (f"{pool.role.key}_min", f"{pool.role.key}_max") if field in given]
        for field in fields:
            _check_size(pool, field, given[field])
        least = given.get(f"{pool.role.key}_min", pool.min)
        most = given.get(f"{pool.role.key}_max", pool.max)
        if fields and least > most:
            raise InvalidRequestError(f"{pool.role.key}_min would be {least}, which is above its max of {most}")
        bounds[pool] = least, most
    for pool in state.deployment.pools:
        pool.min, pool.max = bounds[pool]
        pool.standby = given.get(f"{pool.role.key}_standby", pool.standby)
    if "paused" in given:
        state.autoscaler = "paused" if given["paused"] else "on"


def _check_size(pool: Pool, field: str, size: int) -> None:
    if not pool.wanted:
        raise InvalidRequestError("the experts are colocated (experts.workers is 0), so they have no pool to resize")
    if not pool.fewest <= size <= MAX_WORKERS:
        why = f" ({pool.role.key}.copies)" if pool.fewest > 1 else ""
        raise InvalidRequestError(f"{field} must be from {pool.fewest}{why} to {MAX_WORKERS}, not {size}")


def _set_size(state: ClusterState, pool: Pool, decision: Decision) -> None:
    pool.reason = decision.reason
    if decision.workers == pool.wanted:
        return
    if decision.workers > pool.wanted:
        pool.grown += 1
    else:
        pool.shrunk += 1
    change = admin_pb2.Decision(
        time_s=time.time(), role=pool.role, before=pool.wanted, after=decision.workers, reason=decision.reason
    )
    pool.wanted = decision.workers
    state.decisions = [*state.decisions, change][-_KEPT_DECISIONS:]
    log_event(logger, "pool resized", role=pool.role, before=change.before, after=change.after, reason=change.reason)


async def keep_autoscaling(state: ClusterState) -> None:
    """Measure the load, and size the pools for it. While paused, it measures but changes no size."""
    attention, experts = state.deployment.pools
    config = state.config.autoscale
    by_traffic = AttentionScaler(or_auto(config.attention.target_qps, None), config.max_queue_s, config.down_after_s)
    by_busy_time = ExpertScaler(config.down_after_s)
    await state.changes.until(lambda: state.has_started and not state.is_taking_over)
    while not state.is_stopping:
        traffic = await _measure_traffic(state)
        is_healthy = may_shrink(state)
        decisions = {attention: by_traffic.decide(now_s(), traffic, attention, is_healthy)}
        if experts.wanted:
            decisions[experts] = by_busy_time.decide(now_s(), _busy_s(state, experts), experts, is_healthy)
        state.offered_qps = by_traffic.offered_qps
        state.target_qps = by_traffic.target_qps or 0
        if state.autoscaler == "on":
            for pool, decision in decisions.items():
                _set_size(state, pool, decision)
        state.changes.notify()
        await asyncio.sleep(_ROUND_S)


async def _measure_traffic(state: ClusterState) -> Traffic | None:
    """Return None if any router's figures are missing. A router that is known to be silent is not asked."""
    asked = [router for router in state.routers if router.report]
    polls = [asyncio.wait_for(router.process.call(RouterApi.poll, 0, None), _REPORT_TIMEOUT_S) for router in asked]
    loads = []
    for router, report in zip(asked, await asyncio.gather(*polls, return_exceptions=True), strict=True):
        if isinstance(report, RouterReport):
            before = router.counted or report
            state.offered += report.offered - before.offered
            state.finished += report.finished - before.finished
            router.counted = report
            loads.append(report.load)
    if not loads or len(loads) < len(state.routers):
        return None
    serving = len(state.deployment.attention.in_state(State.READY))
    queued_s = max(load.queued_s for load in loads)
    return Traffic(state.offered, state.finished, queued_s, max(map(kv_usage, loads)), serving)


def _busy_s(state: ClusterState, pool: Pool) -> float | None:
    """Return None unless exactly the wanted workers serve and report, and no experts are moving."""
    is_steady = state.deployment.is_placement_current and not state.deployment.is_moving
    are_well = all(worker.has_share and not suspicion(state, worker) for worker in pool.active)
    return pool.busy_s if is_steady and are_well and len(pool.active) == pool.wanted else None
