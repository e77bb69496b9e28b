"""A deployment: one checkpoint, the pools of workers that serve it, and the placement of its experts."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.controller.processes.interfaces import Process
from moesaic.cluster.controller.processes.updates import Updates
from moesaic.cluster.layout.initial import Layout, WorkerLayout
from moesaic.cluster.policies.worker_states import TRANSITIONS, Event, ReplacementPause, State
from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.process.network import Address


@dataclass(eq=False)
class Record:
    """A part of the cluster's state, of which only the constructor's arguments are saved.

    A field with `init=False` is observed: a new controller starts from its default, and finds it out again.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, own.name) for own in fields(self) if own.init)


@dataclass(eq=False)
class Worker(Record):
    """Everything that the controller knows about one worker."""

    layout: WorkerLayout
    state: State = State.STARTING
    has_loaded: bool = False  # which is saved before it leaves the state of starting
    has_share: bool = False  # whether the deployment's placement was made for this worker, among others

    process: Process | None = field(init=False, default=None)
    pid: int = field(init=False, default=0)
    activity: str = field(init=False, default="waiting for Ray to start the process")  # while it is starting
    address: Address | None = field(init=False, default=None)  # once this controller knows that it has loaded
    loaded_s: float = field(init=False, default=float("-inf"))  # an inherited worker counts as having served for long
    draining_since_s: float | None = field(init=False, default=None)
    measured: WorkerStatus = field(init=False, default_factory=WorkerStatus)
    updates: Updates = field(init=False, default_factory=Updates)
    is_inherited: bool = field(init=False, default=False)  # from an earlier controller, and not heard from yet
    is_silent: bool = field(init=False, default=False)

    @property
    def id(self) -> str:
        return self.layout.settings.id

    @property
    def is_stopping(self) -> bool:
        return self.state is State.STOPPING

    def apply(self, event: Event) -> None:
        """Change its state. Nothing changes a worker that is stopping, since a late answer must not bring it back."""
        if not self.is_stopping:
            self.state = TRANSITIONS[self.state][event]
            self.draining_since_s = None


@dataclass(eq=False)
class Pool(Record):
    """The workers of one role, and how many there should be. `PoolStatus` in admin.proto explains most fields."""

    role: Role
    workers: list[Worker]  # oldest first, with those that are stopping
    wanted: int
    min: int
    max: int
    next_number: int  # of a worker's id, since an id is never used again
    fewest: int = 1  # the smallest size that an operator may ask for
    standby: int = 0
    kernels: str = ""  # the kernel set that all its workers must have, which the first one decides
    lost: int = 0
    grown: int = 0
    shrunk: int = 0
    last_loss: str = ""

    reason: str = field(init=False, default="")
    without_node: int = field(init=False, default=0)
    busy_s: float = field(init=False, default=0.0)  # the time that its workers have reported computing
    pause: ReplacementPause = field(init=False, default_factory=ReplacementPause)
    next_start_s: float = field(init=False, default=0.0)

    @property
    def active(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.is_stopping]

    def in_state(self, *states: State) -> list[Worker]:
        return [worker for worker in self.workers if worker.state in states]


@dataclass(eq=False)
class Deployment(Record):
    """One checkpoint, with its pools and the placement of its experts."""

    layout: Layout  # as at the start, and without secrets
    attention: Pool
    experts: Pool  # which is empty if the experts are colocated
    placement: Placement

    # Attention workers are not told a placement before it is saved, or a successor could drop copies that they use.
    is_placement_saved: bool = field(init=False, default=True)
    is_moving: bool = field(init=False, default=False)  # whether experts are moving between workers
    expert_rows: list[list[float]] = field(init=False, default_factory=list)  # the recent load, by layer and expert

    @classmethod
    def first(cls, config: Config, layout: Layout) -> Self:
        workers = [replace(worker, settings=replace(worker.settings, secret="")) for worker in layout.workers]
        layout = replace(layout, workers=workers, router=replace(layout.router, secret="", tenants=(), fallback=None))

        def new_pool(role: Role, fewest: int) -> Pool:
            workers = [Worker(own, has_share=role is Role.EXPERT) for own in layout.workers if own.need.role == role]
            size = len(workers)
            bounds = getattr(config.autoscale, role.key)
            least = max(or_auto(bounds.min, size), fewest)
            return Pool(role, workers, wanted=size, min=least, max=bounds.max, next_number=size, fewest=fewest)

        attention = new_pool(Role.ATTENTION, fewest=1)
        attention.standby = config.autoscale.attention.standby
        experts = new_pool(Role.EXPERT, fewest=config.experts.copies)
        return cls(layout, attention, experts, layout.placement)

    @property
    def pools(self) -> tuple[Pool, ...]:
        return self.attention, self.experts

    @property
    def active_workers(self) -> list[Worker]:
        return [worker for pool in self.pools for worker in pool.active]

    @property
    def is_colocated(self) -> bool:
        return not self.placement.holders

    @property
    def is_placement_current(self) -> bool:
        """Whether the placement was made for exactly the expert workers that are in service."""
        ready = {worker.id for worker in self.experts.in_state(State.READY)}
        sharing = {worker.id for worker in self.experts.active if worker.has_share}
        return sharing == ready and self.placement.worker_ids <= ready

    def pool_of(self, worker: Worker) -> Pool:
        return next(pool for pool in self.pools if pool.role == worker.layout.need.role)

    def expert_addresses(self) -> dict[str, Address]:
        """Return the expert workers that attention workers should have links to."""
        used = [worker for worker in self.experts.active if worker.state is State.READY or worker.has_share]
        return {worker.id: worker.address for worker in used if worker.address}
