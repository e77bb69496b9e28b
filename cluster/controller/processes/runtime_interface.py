"""All that the controller knows of Ray. `cluster/runtime` implements it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeAlias, TypeVar

from moesaic.cluster.config.schema import LogConfig
from moesaic.cluster.layout.node_assignment import Node, Resources
from moesaic.protos.contracts.router_report import RouterInfo
from moesaic.protos.contracts.settings import RouterSettings, WorkerInfo, WorkerSettings

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Info = TypeVar("Info", RouterInfo, WorkerInfo)
Method: TypeAlias = Callable[Concatenate[Any, Arguments], Result]  # of a class in `control_api`
NodeRequest: TypeAlias = Sequence[Any]  # only the runtime reads its entries


class Process(Protocol):
    """One controller's handle on a process that hosts a router or a worker.

    A call raises `MoesaicError` if it fails or the process has died, and `SupersededError` once a later controller has
    called the process. A call to a frozen process never returns.
    """

    async def pid(self) -> int: ...

    async def version(self) -> str: ...

    async def progress(self) -> int:
        """Return a count that grows while the process loads something."""

    async def fetch(self, model: str, folder: Path, weights: bool, stall_timeout_s: float, files: list[str]) -> Path:
        """Return the folder of the checkpoint on the process's node, after downloading what is missing there."""

    async def create(
        self, log: LogConfig, api: Callable[Arguments, object], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """Construct the router or the worker. The first argument of its constructor is its settings."""

    async def info(self, kind: type[Info]) -> Info | None:
        """Return how the router or the worker describes itself, or None if it has not been constructed."""

    async def settings(self) -> RouterSettings | WorkerSettings:
        """Return the settings that it was constructed with, secrets included."""

    async def call(
        self, method: Method[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result: ...

    async def call_for_large_result(self, method: Callable[[Any], Result]) -> Result:
        """The same call must not run twice at once."""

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
