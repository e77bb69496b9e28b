"""The parts of a deployment: its groups, their pools and their workers, and the sizes that are wanted."""

import asyncio
import functools
from dataclasses import dataclass, field, fields
from typing import Any

from moesaic.cluster.controller.processes.interfaces import Process
from moesaic.cluster.controller.processes.updates import Updates
from moesaic.cluster.layout.initial import WorkerLayout
from moesaic.cluster.policies.worker_states import TRANSITIONS, Event, ReplacementPause, State
from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import MAX_WORKERS
from moesaic.protos.process.network import Address


@dataclass(eq=False)
class Record:
    """A part of the cluster's state, of which only the constructor's arguments are saved.

    A field with `init=False` is observed: a new controller starts from its default, and finds it out again.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        kind: type = type(self)
        return kind, tuple(getattr(self, name) for name in _saved_names(kind))


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [own.name for own in fields(kind) if own.init]


@dataclass(eq=False)
class Worker(Record):
    """Everything that the controller knows about one worker."""

    layout: WorkerLayout
    state: State = State.STARTING
    has_loaded: bool = False  # which is saved before it leaves the state of starting
    has_share: bool = False  # whether its group's placement was made for this worker, among others
    binding: str = ""  # the NUMA nodes that its process has been bound to, in words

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
    began_stopping: asyncio.Event = field(init=False, default_factory=asyncio.Event)

    @property
    def id(self) -> str:
        return self.layout.settings.id

    @property
    def place(self) -> tuple[str | int, ...]:
        """Its node's id and the numbers of its NUMA nodes, or nothing if it is not bound."""
        numbers = [own.number for own in self.layout.need.numa]
        return (self.layout.node.id, *numbers) if numbers else ()

    @property
    def is_stopping(self) -> bool:
        return self.state is State.STOPPING

    def apply(self, event: Event) -> None:
        """Change its state. Nothing changes a worker that is stopping, since a late answer must not bring it back."""
        if not self.is_stopping:
            self.state = TRANSITIONS[self.state][event]
            self.draining_since_s = None
        if self.is_stopping:
            self.began_stopping.set()


@dataclass(eq=False)
class Target(Record):
    """How many there should be of something: groups, or the workers in each group's pool.

    `PoolStatus` in admin.proto explains most fields.
    """

    name: str  # in `status` and in the log
    key: str  # in the config and in orders
    wanted: int
    min: int
    max: int
    next_number: int  # of a group or in a worker's id, since neither is ever used again
    fewest: int = 1  # the smallest size that an operator may ask for
    most: int = MAX_WORKERS  # the largest
    grown: int = 0
    shrunk: int = 0

    reason: str = field(init=False, default="")


@dataclass(eq=False)
class PoolTarget(Target):
    """What the pools of one role have in common, in all groups."""

    standby: int = 0
    kernels: str = ""  # the kernel set that all their workers must have, which the first one decides
    lost: int = 0

    busy_s: float = field(init=False, default=0.0)  # the time that their workers have reported computing


def without_encoders() -> PoolTarget:
    """The encoder target of a deployment that takes no images, or whose saved state has no encoder pool."""
    return PoolTarget(Role.ENCODER, Role.ENCODER.key, wanted=0, min=0, max=0, next_number=0, most=0)


@dataclass(eq=False)
class Pool(Record):
    """The workers of one role in one group."""

    role: Role
    target: PoolTarget
    workers: list[Worker]  # oldest first, with those that are stopping
    last_loss: str = ""

    without_node: int = field(init=False, default=0)
    pause: ReplacementPause = field(init=False, default_factory=ReplacementPause)
    next_start_s: float = field(init=False, default=0.0)

    @property
    def active(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.is_stopping]

    @property
    def is_complete(self) -> bool:
        return len(self.in_state(State.READY)) >= self.target.wanted

    def in_state(self, *states: State) -> list[Worker]:
        return [worker for worker in self.workers if worker.state in states]


@dataclass(eq=False)
class Group(Record):
    """An expert pool, the pools that work with it, and the placement of their experts."""

    number: int
    attention: Pool
    experts: Pool  # which is empty if the experts are colocated
    prefill: Pool  # which is empty unless the deployment has started with such workers
    placement: Placement
    has_experts: bool = True  # from when a complete expert pool has loaded them, until all their holders are lost
    is_draining: bool = False  # it is forgotten once its workers are gone
    encoder: Pool = field(default_factory=lambda: Pool(Role.ENCODER, without_encoders(), []))

    # Attention workers are not told a placement before it is saved, or a successor could drop copies that they use.
    is_placement_saved: bool = field(init=False, default=True)
    is_moving: bool = field(init=False, default=False)  # whether experts are moving between workers
    has_old_budgets: bool = field(init=False, default=False)  # whether its expert workers could now have more memory

    @property
    def pools(self) -> tuple[Pool, ...]:
        return self.attention, self.experts, *(own for own in (self.prefill, self.encoder) if own.target.most)

    @property
    def active_workers(self) -> list[Worker]:
        return self.callers + self.experts.active + self.encoder.active

    @property
    def callers(self) -> list[Worker]:
        """The active workers that call the experts. Routers have a stream to each."""
        return self.attention.active + self.prefill.active

    def callers_in(self, *states: State) -> list[Worker]:
        return self.attention.in_state(*states) + self.prefill.in_state(*states)

    @property
    def can_serve(self) -> bool:
        return self.has_experts and bool(self.attention.in_state(State.READY, State.DRAINING))

    @property
    def is_placement_current(self) -> bool:
        """Whether the placement was made for exactly the expert workers that are in service."""
        ready = {worker.id for worker in self.experts.in_state(State.READY)}
        sharing = {worker.id for worker in self.experts.active if worker.has_share}
        return sharing == ready and self.placement.worker_ids <= ready

    def encoder_addresses(self) -> dict[str, Address]:
        """Return the encoder workers that take new images."""
        return {worker.id: worker.address for worker in self.encoder.in_state(State.READY) if worker.address}

    def expert_addresses(self) -> dict[str, Address]:
        """Return the expert workers that attention workers should have links to."""
        used = [worker for worker in self.experts.active if worker.state is State.READY or worker.has_share]
        return {worker.id: worker.address for worker in used if worker.address}
