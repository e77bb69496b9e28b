"""A deployment: one checkpoint, and the groups that serve it, each with its pools and its placement."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, Self

from moesaic.cluster.config.deployments import overlay
from moesaic.cluster.config.schema import (
    AttentionBounds,
    AutoscaleConfig,
    Config,
    EncoderBounds,
    ExpertBounds,
    GroupBounds,
    PrefillBounds,
    or_auto,
)
from moesaic.cluster.controller.state.groups import Group, Pool, PoolTarget, Record, Target, Worker, without_encoders
from moesaic.cluster.layout.initial import Layout
from moesaic.cluster.layout.pool_sizes import group_bounds
from moesaic.cluster.policies.autoscaler import PrefillTotals
from moesaic.protos.admin_pb2 import Decision
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import MAX_GROUPS, DeploymentSettings


class Stage(StrEnum):
    """Where a deployment is in its life. `status` shows the first three."""

    STARTING = "starting"
    SERVING = "serving"
    DRAINING = "draining"  # it gets no new requests, but lost workers are still replaced
    STOPPING = "stopping"  # it is forgotten once its workers are gone


@dataclass(eq=False)
class Deployment(Record):
    """One checkpoint, and the groups of workers that serve it."""

    config: Config  # of which only the deployment's own keys count
    layout: Layout  # as at the start, and without secrets
    attention: PoolTarget
    experts: PoolTarget
    prefill: PoolTarget  # whose `most` is 0 if the deployment has no such pool
    group_count: Target
    groups: dict[int, Group]  # by number, oldest first
    rank: int  # of its name: the number of the first deployment that had it
    autoscaler: Literal["off", "on", "paused"]
    stage: Stage = Stage.STARTING
    share: float = 0.0  # of its name's new requests
    has_served: bool = False  # whether it has ever had a share
    is_cramped: bool = False  # from `start_small`, until those that it replaces are gone
    has_yielded: bool = False  # whether it has given up workers to one that replaces it
    decisions: list[Decision] = field(default_factory=list)  # the latest changes of size
    encoder: PoolTarget = field(default_factory=without_encoders)

    expert_rows: list[list[float]] = field(init=False, default_factory=list)  # the recent load, by layer and expert
    prefill_totals: PrefillTotals = field(init=False, default=PrefillTotals())  # of all its workers, as far as measured
    offered_qps: float = field(init=False, default=0.0)
    target_qps: float = field(init=False, default=0.0)
    busy_at_s: float | None = field(init=False, default=None)  # while it drains: when it may last have had a request
    lacked_router_s: float = field(init=False, default=float("-inf"))  # and when a router was last missing

    @classmethod
    def first(cls, config: Config, layout: Layout, rank: int) -> Self:
        """A new deployment with the layout's workers, none of which has started."""
        workers = [replace(worker, settings=replace(worker.settings, secret="")) for worker in layout.workers]
        layout = replace(layout, workers=workers)
        count = len(layout.placements)

        def new_target(role: Role, fewest: int) -> PoolTarget:
            total = len([worker for worker in workers if worker.need.role == role])
            bounds = getattr(config.autoscale, role.key)
            least = max(or_auto(bounds.min, total // count), fewest)
            return PoolTarget(role, role.key, total // count, least, bounds.max, next_number=total, fewest=fewest)

        attention = new_target(Role.ATTENTION, fewest=1)
        attention.standby = config.autoscale.attention.standby
        experts = new_target(Role.EXPERT, fewest=config.experts.copies)
        prefill = new_target(Role.PREFILL, fewest=0)
        prefill.most = prefill.most if prefill.wanted else 0
        least, most = group_bounds(config) if config.autoscale.enabled else (count, count)
        group_count = Target("groups", "groups", count, least, most, next_number=0, most=MAX_GROUPS)
        autoscaler: Literal["on", "off"] = "on" if config.autoscale.enabled else "off"
        deployment = cls(config, layout, attention, experts, prefill, group_count, {}, rank, autoscaler)
        if layout.deployment.images:
            deployment.encoder = new_target(Role.ENCODER, fewest=1)
        for placement in layout.placements:
            deployment.add_group(placement)
        for own in workers:
            worker = Worker(own, has_share=own.need.role is Role.EXPERT)
            deployment.pool_of(worker).workers.append(worker)
        return deployment

    def start_small(self) -> None:
        """Forget the first workers, which have not started, and ask only for the fewest that can serve."""
        self.is_cramped = True
        self.groups.clear()
        for target in self.targets:
            target.next_number = 0
            target.wanted = min(target.wanted, target.fewest)

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        self.busy_at_s = None

    @property
    def settings(self) -> DeploymentSettings:
        return self.layout.deployment

    @property
    def id(self) -> str:
        return self.settings.id

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def number(self) -> int:
        return self.settings.number

    @property
    def checkpoint(self) -> str:
        return self.layout.workers[0].settings.fingerprint

    @property
    def pool_targets(self) -> list[PoolTarget]:
        return [self.attention, self.experts, *(own for own in (self.prefill, self.encoder) if own.most)]

    @property
    def targets(self) -> list[Target]:
        return [*self.pool_targets, self.group_count]

    @property
    def sizes(self) -> dict[str, int]:
        return {target.key: target.wanted for target in self.targets}

    @property
    def present_autoscale(self) -> AutoscaleConfig:
        """Its config's section, with the bounds that operators have set since."""
        attention, experts, prefill, groups = self.attention, self.experts, self.prefill, self.group_count
        encoder = self.encoder
        standby = AutoscaleConfig(attention=AttentionBounds(standby=attention.standby))
        autoscale = overlay(self.config.autoscale, standby)
        if not autoscale.enabled:
            return autoscale
        bounds = AutoscaleConfig(
            attention=AttentionBounds(min=attention.min, max=attention.max),
            experts=ExpertBounds(min=experts.min, max=experts.max) if experts.wanted else ExpertBounds(),
            prefill=PrefillBounds(min=prefill.min, max=prefill.max) if prefill.most else PrefillBounds(),
            encoder=EncoderBounds(min=encoder.min, max=encoder.max) if encoder.most else EncoderBounds(),
            groups=GroupBounds(min=groups.min, max=groups.max),
        )
        return overlay(autoscale, bounds)

    @property
    def starting_sizes(self) -> dict[str, int]:
        """Its sizes for a config, capped at the autoscaler's maximum, which they may exceed while that is paused."""
        is_bounded = self.config.autoscale.enabled
        return {own.key: min(own.wanted, own.max) if is_bounded else own.wanted for own in self.targets}

    def resize(self, sizes: dict[str, int]) -> None:
        for target in self.targets:
            target.wanted = sizes.get(target.key, target.wanted)

    @property
    def is_changing(self) -> bool:
        """Whether it has workers or groups that are on their way out."""
        if self.stage in (Stage.DRAINING, Stage.STOPPING) or len(self.groups) > self.group_count.wanted:
            return True
        return any(len(pool.workers) > pool.target.wanted for pool in self.pools)

    @property
    def pools(self) -> list[Pool]:
        return [pool for group in self.groups.values() for pool in group.pools]

    @property
    def active_workers(self) -> list[Worker]:
        return [worker for pool in self.pools for worker in pool.active]

    @property
    def is_colocated(self) -> bool:
        return not self.layout.placement.holders

    @property
    def has_groups(self) -> bool:
        """Whether it has had several groups, or may get them. Until then, nothing that it shows mentions groups."""
        return max(self.group_count.next_number, self.group_count.wanted, self.group_count.max) > 1

    @property
    def serving_groups(self) -> list[Group]:
        """The groups that get requests. While none can serve, all do what they can, as a lone group always does."""
        staying = [group for group in self.groups.values() if not group.is_draining]
        return [group for group in staying if group.can_serve] or staying

    def add_group(self, placement: Placement | None = None) -> Group:
        """Add a group without workers. Without a placement, it gets one once its expert workers have started."""
        without_holders = tuple(((),) * len(layer) for layer in self.layout.placement.holders)
        group = Group(
            number=self.group_count.next_number,
            attention=Pool(Role.ATTENTION, self.attention, []),
            experts=Pool(Role.EXPERT, self.experts, []),
            prefill=Pool(Role.PREFILL, self.prefill, []),
            encoder=Pool(Role.ENCODER, self.encoder, []),
            placement=placement or Placement(0, without_holders),
            has_experts=self.is_colocated or placement is not None,
        )
        self.groups[group.number] = group
        self.group_count.next_number += 1
        return group

    def group_of(self, worker: Worker) -> Group:
        return self.groups[worker.layout.need.group]

    def pool_of(self, worker: Worker) -> Pool:
        return next(pool for pool in self.group_of(worker).pools if pool.role is worker.layout.need.role)
