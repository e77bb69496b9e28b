"""The orders that set the sizes of the pools and the number of groups, and the autoscaler's bounds."""

import logging
import time
from collections.abc import Collection

from moesaic.cluster.controller.rollouts.orders import find_deployment
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment
from moesaic.cluster.controller.state.groups import Target
from moesaic.cluster.policies.autoscaler import Decision
from moesaic.protos import admin_pb2
from moesaic.protos.contracts.settings import MAX_WORKERS
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.process.logs import log_event

logger = logging.getLogger(__name__)

_KEPT_DECISIONS = 20


def _given(order: admin_pb2.ScaleRequest | admin_pb2.AutoscaleRequest) -> dict[str, int]:
    return {field.name: value for field, value in order.ListFields() if field.name != "deployment"}


def _resizable(state: ClusterState, given: str) -> Deployment:
    deployment = find_deployment(state, given)
    if state.is_sized_by_rollout(deployment):
        raise InvalidRequestError(f"{deployment.id} is being resized by a rollout: wait until that has ended")
    return deployment


def scale(state: ClusterState, order: admin_pb2.ScaleRequest) -> None:
    deployment = _resizable(state, order.deployment)
    given = _given(order)
    _check_has_pools(deployment, given)
    targets = [target for target in deployment.targets if target.key in given]
    if not targets:
        raise InvalidRequestError("give a size for the attention pool or the expert pool, or a number of groups")
    if deployment.autoscaler == "on":
        raise InvalidRequestError("the autoscaler sets the sizes: change its bounds, or pause it first")
    for target in targets:
        _check_size(deployment, target, target.key, given[target.key])
    for target in targets:
        set_size(deployment, target, Decision(given[target.key], "an operator asked for it"))


def configure_autoscaler(state: ClusterState, order: admin_pb2.AutoscaleRequest) -> None:
    deployment = _resizable(state, order.deployment)
    given = _given(order)
    _check_has_pools(deployment, given)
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


def _check_has_pools(deployment: Deployment, given: Collection[str]) -> None:
    if not deployment.prefill.most and any(field.startswith("prefill") for field in given):
        raise InvalidRequestError(
            "this deployment has no prefill pool: deploy the model with prefill.workers=1 or more"
        )
    if not deployment.encoder.most and any(field.startswith("encoder") for field in given):
        raise InvalidRequestError(f"this deployment has no encoder pool: {deployment.settings.why_no_images}")


def _check_size(deployment: Deployment, target: Target, field: str, size: int) -> None:
    lacks_pool = target is deployment.experts and not target.wanted
    if lacks_pool and not (deployment.settings.has_experts or deployment.settings.has_tables):
        raise InvalidRequestError("this is a dense model, which has no experts, so there is no expert pool to resize")
    if lacks_pool:
        held = "experts" if deployment.settings.has_experts else "memory tables"
        raise InvalidRequestError(
            f"the {held} are colocated (experts.workers is 0), so they have no pool to resize: start the model with"
            " experts.workers of 1 or more"
        )
    fewest = target.fewest if field == target.key else max(target.fewest, 1)  # an empty pool shows no demand
    if not fewest <= size <= target.most:
        why = f" ({target.key}.copies)" if fewest > 1 else ""
        raise InvalidRequestError(f"{field} must be from {fewest}{why} to {target.most}, not {size}")


def set_size(deployment: Deployment, target: Target, decision: Decision) -> None:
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
