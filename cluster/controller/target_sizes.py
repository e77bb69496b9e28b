"""The sizes that are wanted: from operators' orders, and from the autoscaler."""

import logging
import time

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.policies.autoscaler import AttentionScaler, Decision, ExpertScaler, Traffic
from moesaic.protos.admin_pb2 import AutoscaleRequest, PoolStatus, ScaleRequest, Scaling
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import MAX_WORKERS
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.process.logs import log_event

logger = logging.getLogger(__name__)

_KEPT_DECISIONS = 20
_FIELDS = {Role.ATTENTION: Role.ATTENTION, Role.EXPERT: "experts"}  # by role


class TargetSizes:
    def __init__(self, config: Config, scaling: Scaling) -> None:
        """It writes its decisions to `scaling`."""
        self._scaling, self._copies, auto = scaling, config.experts.copies, config.autoscale
        self._attention = AttentionScaler(or_auto(auto.attention.target_qps, None), auto.max_queue_s, auto.down_after_s)
        self._experts = ExpertScaler(auto.down_after_s)
        experts = scaling.pools[Role.EXPERT]
        experts.min = max(experts.min, self._copies)

    def standby(self, role: str) -> int:
        """The autoscaler's maximum counts standby workers too."""
        pool = self._scaling.pools[role]
        return pool.standby if self._scaling.autoscaler == "off" else min(pool.standby, max(pool.max - pool.wanted, 0))

    def scale(self, order: ScaleRequest) -> None:
        sizes = {role: getattr(order, field) for role, field in _FIELDS.items() if order.HasField(field)}
        if not sizes:
            raise InvalidRequestError("give a size for the attention pool, the expert pool or both")
        if self._scaling.autoscaler == "on":
            raise InvalidRequestError("the autoscaler sets the sizes: change its bounds, or pause it first")
        for role, size in sizes.items():
            self._check(role, _FIELDS[role], size)
        for role, size in sizes.items():
            self._apply(role, Decision(size, "an operator asked for it"))

    def configure(self, order: AutoscaleRequest) -> None:
        given = {field.name: value for field, value in order.ListFields()}
        if self._scaling.autoscaler == "off" and given.keys() - {"attention_standby"}:
            raise InvalidRequestError("this cluster has no autoscaler: start it with autoscale.enabled")
        if not 0 <= order.attention_standby <= MAX_WORKERS:
            raise InvalidRequestError(f"attention_standby must be from 0 to {MAX_WORKERS}")
        changed = {}
        for role, prefix in _FIELDS.items():
            changed[role] = pool = PoolStatus()
            pool.CopyFrom(self._scaling.pools[role])
            for name in ("min", "max", "standby"):
                if (field := f"{prefix}_{name}") in given:
                    setattr(pool, name, given[field])
                    if name != "standby":
                        self._check(role, field, given[field])
            if pool.min > pool.max and {f"{prefix}_min", f"{prefix}_max"} & given.keys():
                raise InvalidRequestError(f"{prefix}_min would be {pool.min}, which is above its max of {pool.max}")
        for role, pool in changed.items():
            self._scaling.pools[role].CopyFrom(pool)
        if "paused" in given:
            self._scaling.autoscaler = "paused" if order.paused else "on"

    def follow(self, traffic: Traffic | None, experts_busy_s: float | None, may_shrink: bool) -> None:
        """While it is paused, the autoscaler still watches, and its decisions are dropped."""
        scaling, now_s = self._scaling, time.monotonic()
        decisions = {Role.ATTENTION: self._attention.decide(now_s, traffic, scaling.pools[Role.ATTENTION], may_shrink)}
        if scaling.pools[Role.EXPERT].wanted:
            decisions[Role.EXPERT] = self._experts.decide(now_s, experts_busy_s, scaling.pools[Role.EXPERT], may_shrink)
        scaling.offered_qps, scaling.target_qps = self._attention.offered_qps, self._attention.target_qps or 0
        for role, decision in decisions.items() if scaling.autoscaler == "on" else ():
            self._apply(role, decision)

    def _check(self, role: str, field: str, size: int) -> None:
        if role == Role.EXPERT and not self._scaling.pools[role].wanted:
            raise InvalidRequestError(
                "the experts are colocated (experts.workers is 0), so they have no pool to resize"
            )
        least, why = (self._copies, " (experts.copies)" * (self._copies > 1)) if role == Role.EXPERT else (1, "")
        if not least <= size <= MAX_WORKERS:
            raise InvalidRequestError(f"{field} must be from {least}{why} to {MAX_WORKERS}, not {size}")

    def _apply(self, role: str, decision: Decision) -> None:
        pool, decisions = self._scaling.pools[role], self._scaling.decisions
        before, pool.wanted, pool.reason = pool.wanted, decision.workers, decision.reason
        if pool.wanted != before:
            pool.grown += pool.wanted > before
            pool.shrunk += pool.wanted < before
            decisions.add(time_s=time.time(), role=role, before=before, after=pool.wanted, reason=decision.reason)
            del decisions[:-_KEPT_DECISIONS]
            log_event(logger, "pool resized", role=role, before=before, after=pool.wanted, reason=decision.reason)
