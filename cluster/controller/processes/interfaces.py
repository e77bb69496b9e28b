"""All that the controller knows of routers, workers and Ray.

Importing the real classes would import torch and Ray. mypy compares them with these in `cluster/runtime`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeAlias, TypeVar

from moesaic.cluster.config.schema import LogConfig
from moesaic.cluster.layout.node_assignment import Node, Resources
from moesaic.cluster.machine.numa import NumaNode
from moesaic.protos.admin_pb2 import StatusReply, WorkerStatus
from moesaic.protos.contracts.images import ImageSettings
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.router_report import RouterReport
from moesaic.protos.contracts.settings import (
    AttentionSettings,
    DeploymentSettings,
    RouterSettings,
    Succession,
    Traffic,
    WorkerSettings,
)
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Vocabulary

# Ray puts a value of over 100 KB in its object store, which is small, and spills to disk. A vocabulary would fill it
# and API keys must stay out of it, so these travel in pieces that go straight from one process to the other.
PIECE_BYTES = 90_000

Args = ParamSpec("Args")
Result = TypeVar("Result")
Method: TypeAlias = Callable[Concatenate[Any, Args], Result]  # of one of the `Api` classes
NodeRequest: TypeAlias = Sequence[Any]  # only the runtime reads its entries


class SupersededError(Exception):
    """A later controller has taken over, so this one must stop."""


class HostApi(Protocol):
    """What the controller may ask of any process, even before that has constructed its router or worker."""

    def pid(self) -> int: ...
    def version(self) -> str: ...
    def progress(self) -> int: ...  # a count that grows while it loads something
    def bind(self, nodes: Sequence[NumaNode], /) -> tuple[str, str]: ...  # in words: what took effect, and any refusal
    def fetch(self, model: str, folder: Path, weights: bool, stall_timeout_s: float, files: list[str], /) -> Path: ...
    def info(self) -> Any: ...  # a `RouterInfo` or a `WorkerInfo`, or None before the construction
    def settings(self) -> RouterSettings | WorkerSettings: ...  # with the secrets


class RouterApi(Protocol):
    """What the controller may ask of a router."""

    def __init__(
        self, settings: RouterSettings, grpc_address: Address, http_address: Address, succession: Succession, /
    ) -> None: ...
    def load_tokenizer(self) -> None: ...
    def add_deployment(self, settings: DeploymentSettings, /) -> None: ...
    def remove_deployment(self, deployment: str, /) -> None: ...
    def vocabulary(self, deployment: str, /) -> Vocabulary: ...
    def set_traffic(self, traffic: Sequence[Traffic], /) -> None: ...
    def set_workers(
        self,
        addresses: Mapping[str, Address],
        in_service: Collection[str],
        groups: Mapping[str, int],
        owners: Mapping[str, str],
        /,
    ) -> None: ...
    def hand_over(self, worker_ids: Collection[str], /) -> None: ...
    def show(self, status: StatusReply, answers: Mapping[int, str], /) -> None: ...
    def show_load(self, rows: list[list[float]], /) -> None: ...
    def show_config(self, yaml: str, /) -> None: ...
    def current_settings(self) -> RouterSettings: ...  # with the secrets
    def reload_from_pieces(self, *pieces: bytes) -> str: ...
    def open_ports(self) -> None: ...
    def leave(self, timeout_s: float, /) -> None: ...
    def poll(self, wait_s: float, known: RouterReport | None, /) -> RouterReport: ...
    def drain(self, timeout_s: float, /) -> None: ...
    def close(self) -> None: ...


class WorkerApi(Protocol):
    """What the controller may ask of any worker that has a part of the language model."""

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
    def use_encoders(self, encoder_workers: Mapping[str, Address], /) -> None: ...


class ExpertWorkerApi(WorkerApi, Protocol):
    """What the controller may ask of an expert worker."""

    def __init__(self, settings: WorkerSettings, held: Sequence[tuple[int, int]], /) -> None: ...
    def hold(self, held: Sequence[tuple[int, int]], dram_bytes: int | None, keep_old: bool, /) -> None: ...


class EncoderWorkerApi(Protocol):
    """What the controller may ask of an encoder worker."""

    def __init__(self, settings: WorkerSettings, images: ImageSettings, /) -> None: ...
    def measure(self) -> WorkerStatus: ...


class Process(Protocol):
    """One controller's handle on a process that hosts a router or a worker.

    A call raises `MoesaicError` if it fails or the process has died, and `SupersededError` once a later controller has
    called the process. A call to a frozen process never returns.
    """

    name: str  # of the router or the worker

    async def create(self, log: LogConfig, api: Callable[Args, Any], /, *args: Args.args, **_: Args.kwargs) -> None:
        """Construct the router or the worker. The first argument of its constructor is its settings."""

    async def call(self, method: Method[Args, Result], /, *args: Args.args, **_: Args.kwargs) -> Result: ...

    async def call_in_pieces(self, method: Method[Args, Result], /, *args: Args.args, **_: Args.kwargs) -> Result:
        """For a result that is large or secret. The same call must not run twice at once."""

    async def raise_when_lost(self) -> NoReturn:
        """Raise as soon as the process has died, or a later controller has called it."""


class Runtime(Protocol):
    """The system that runs one cluster's processes and keeps its saved state. No method blocks the event loop."""

    is_detached: bool  # whether processes and saved values outlive the controller, so that a successor can take over

    def start(self, name: str, epoch: int, node: Node, need: Resources | None) -> Process:
        """Start a process for a worker with that need, or else for a router. Calls to it wait until it runs."""

    async def find(self, name: str, epoch: int) -> Process | None:
        """Return a process that an earlier controller started, unless it has died."""

    async def kill(self, name: str) -> None:
        """Kill the process, if there is one. Once this returns, it dies even if the controller dies first."""

    async def nodes(self, known: Sequence[Node]) -> list[Node]:
        """Return the live nodes, this one first. Those that are `known` are not measured again."""

    async def node_request(self) -> NodeRequest:
        """Return the request for nodes that is in force. There is only one, which all jobs share."""

    async def request_nodes(self, full: Sequence[Node], unmet: Sequence[Resources], others: NodeRequest) -> None:
        """Replace that request with `others`, plus room beyond the `full` nodes for the `unmet` workers."""

    async def load(self, key: str) -> bytes | None: ...

    async def save(self, key: str, value: bytes | None) -> None:
        """Save the value, or delete the key if it is None. Saves take effect in the order of the calls."""
