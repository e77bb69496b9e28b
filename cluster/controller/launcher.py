"""The steps of starting and killing a process that routers and workers share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from moesaic.cluster.controller.processes.interfaces import HostApi, Process, Result, Runtime
from moesaic.cluster.controller.processes.waits import (
    START_TIMEOUT_S,
    SilenceError,
    answer_within,
    first_of,
    now_s,
    watch_progress,
)
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.keyring import Keyring
from moesaic.cluster.controller.state.store import StateStore
from moesaic.cluster.layout.node_assignment import Node, Resources
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.settings import DeploymentSettings, WorkerSettings
from moesaic.protos.errors import ConfigError, UnavailableError
from moesaic.protos.process.back_off import BackOff
from moesaic.protos.process.logs import log_warning
from moesaic.protos.version import __version__

logger = logging.getLogger(__name__)

_PROMPT_S = 1.0  # Ray's head has been away if it takes longer to answer


class Launcher:
    """The one way in which a controller starts and kills processes, so that a successor knows of each."""

    def __init__(self, state: ClusterState, runtime: Runtime) -> None:
        self._state = state
        self.runtime = runtime
        self.store = StateStore(runtime, state)
        self.keyring = Keyring(state)
        self.unconfirmed: set[str] = set()  # processes that a successor may have looked for before they were there

    async def start(self, name: str, node: Node, need: Resources | None) -> tuple[Process, int]:
        """Return a new process and its pid. The state must already have its name."""
        await self.store.save()
        self.unconfirmed.add(name)
        process = self.runtime.start(name, self._state.epoch, node, need)
        try:
            pid = await self._await_pid(process)
        except SilenceError:
            if not need:
                raise
            raise ConfigError(
                f"Ray did not start {name} within {START_TIMEOUT_S} s: it needs {format_size(need.memory_bytes)}"
                f" of memory{' and a GPU' if need.gpus else ''} on {node.host}, which other jobs may hold"
            ) from None
        await self.store.save()  # which raises if there is a successor
        self.unconfirmed.remove(name)
        version = await answer_within(process.name, process.call(HostApi.version), START_TIMEOUT_S)
        if version != __version__:
            title = "the router" if process.name == "router" else process.name
            raise ConfigError(
                f"{title} is refused: its node {node.host} has Moesaic {version}, and this cluster runs {__version__}"
            )
        return process, pid

    async def fetch_checkpoint(
        self, process: Process, source: str, settings: DeploymentSettings | WorkerSettings
    ) -> Path:
        """Return the process's own copy of the folder, which may take a download, or lie on a mount that hangs."""
        needs_weights = isinstance(settings, WorkerSettings)
        return await self.fetch_folder(process, source, settings.folder, needs_weights, list(settings.digests or ()))

    async def fetch_folder(self, process: Process, source: str, folder: Path, weights: bool, files: list[str]) -> Path:
        timeout_s = self._state.config.stall_timeout_s
        fetch = process.call(HostApi.fetch, source, folder, weights, timeout_s, files)
        return await first_of(fetch, watch_progress(process, "fetching the checkpoint", timeout_s))

    async def kill(self, name: str) -> None:
        await self.store.save()  # which raises if the process belongs to a successor
        await self.ask_ray(lambda: self.runtime.kill(name))
        self.unconfirmed.discard(name)

    async def ask_ray(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Make a call to the runtime. Once the cluster has started, repeat it for as long as Ray's head is away."""
        back_off = BackOff(first_s=0.1, longest_s=5.0)
        while True:
            try:
                return await call()
            except UnavailableError as error:
                if not self._state.has_started:
                    raise
                log_warning(logger, "Ray does not answer", reason=str(error))
                await asyncio.sleep(back_off.next_pause_s())

    async def _await_pid(self, process: Process) -> int:
        """Wait for a new process's pid. The timeout starts again if Ray's head was away, since nothing starts then."""
        while True:
            try:
                return await answer_within(process.name, process.call(HostApi.pid), START_TIMEOUT_S)
            except SilenceError:
                asked_s = now_s()
                if self._state.has_started:
                    await self.ask_ray(lambda: self.runtime.load("any key"))
                if now_s() < asked_s + _PROMPT_S:
                    raise
