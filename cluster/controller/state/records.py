"""The controller's record of one worker or one router: what it wants of it, and what it has observed."""

from dataclasses import dataclass, field, fields
from typing import Any

from moesaic.cluster.controller.processes.runtime_interface import Process
from moesaic.cluster.controller.processes.updates import Updates
from moesaic.cluster.layout.initial import WorkerLayout
from moesaic.cluster.layout.node_assignment import Node
from moesaic.cluster.policies.worker_states import TRANSITIONS, Event, State
from moesaic.protos.admin_pb2 import RouterStatus, WorkerStatus
from moesaic.protos.contracts.router_report import RouterReport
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
    loaded_s: float | None = field(init=False, default=None)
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
class ServingRouter:
    """What the controller has observed of a router that serves. None of it is saved."""

    process: Process
    status: RouterStatus
    report: RouterReport | None = None  # None before the first one, and while the router is silent
    counted: RouterReport | None = None  # the report that the autoscaler last counted
    answers: dict[int, str] = field(default_factory=dict)  # to its open orders: a refusal, or "" for none
    saved_answers: dict[int, str] = field(default_factory=dict)  # to those whose effects a successor would find
    updates: Updates = field(default_factory=Updates)


@dataclass(eq=False)
class RouterSlot(Record):
    """A place for one router. A replacement listens on the same ports."""

    name: str
    node: Node
    grpc_address: Address
    http_address: Address
    starts: int = 0
    last_loss: str = ""  # why it has no router

    router: ServingRouter | None = field(init=False, default=None)
    is_starting: bool = field(init=False, default=False)  # this controller has started a process that does not serve
    has_ports: bool = field(init=False, default=False)
    is_inherited: bool = field(init=False, default=False)  # an earlier controller's router may still run in it
    is_silent: bool = field(init=False, default=False)  # that router does not answer

    @property
    def process_name(self) -> str:
        return f"{self.name}#{self.starts}"
