"""The constructors and methods of routers and workers that the controller calls.

Importing the real classes would import torch. mypy compares the two in `runtime/actor_classes.py`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from moesaic.protos.admin_pb2 import StatusReply, WorkerStatus
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.router_report import RouterReport
from moesaic.protos.contracts.settings import AttentionSettings, RouterSettings, WorkerSettings
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Vocabulary


class SupersededError(Exception):
    """A later controller has taken over, so this one must stop."""


class RouterApi(Protocol):
    """What the controller may ask of a router."""

    def __init__(self, settings: RouterSettings, grpc_address: Address, http_address: Address, /) -> None: ...
    def load_tokenizer(self) -> None: ...
    def vocabulary(self) -> Vocabulary: ...
    def set_workers(self, addresses: Mapping[str, Address], in_service: Collection[str], /) -> None: ...
    def show(self, status: StatusReply, answers: Mapping[int, str], /) -> None: ...
    def show_load(self, rows: list[list[float]], /) -> None: ...
    def poll(self, wait_s: float, known: RouterReport | None, /) -> RouterReport: ...
    def drain(self, timeout_s: float, /) -> None: ...
    def close(self) -> None: ...


class WorkerApi(Protocol):
    """What the controller may ask of any worker."""

    def measure(self) -> WorkerStatus: ...
    def take_load(self) -> list[list[int]]: ...


class AttentionWorkerApi(WorkerApi, Protocol):
    """What the controller may ask of an attention worker."""

    def __init__(
        self,
        settings: WorkerSettings,
        attention: AttentionSettings,
        expert_workers: Mapping[str, Address],
        placement: Placement,
        vocabulary: Vocabulary | None,
        /,
    ) -> None: ...
    def place(self, expert_workers: Mapping[str, Address], placement: Placement, /) -> None: ...


class ExpertWorkerApi(WorkerApi, Protocol):
    """What the controller may ask of an expert worker."""

    def __init__(self, settings: WorkerSettings, held: Sequence[tuple[int, int]], /) -> None: ...
    def hold(self, held: Sequence[tuple[int, int]], dram_bytes: int | None, keep_old: bool, /) -> None: ...
