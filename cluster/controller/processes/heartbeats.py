"""Calls with a limit on silence. Ray is slow to notice a process that is cut off, and never notices a frozen one."""

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.processes.runtime_interface import Process
from moesaic.cluster.controller.processes.waits import Result, first_of, start_task
from moesaic.protos.contracts.settings import DeploymentSettings, WorkerSettings
from moesaic.protos.errors import ConfigError, MoesaicError, UnavailableError
from moesaic.protos.process.silence import SilenceTimer
from moesaic.protos.version import __version__

START_TIMEOUT_S = 180
_TICK_S = 0.5


class SilenceError(UnavailableError):
    """A process has not answered, or has made no progress, for too long."""


async def answer_within(
    name: str, call: Coroutine[Any, Any, Result], limit_s: float, on_silence: Callable[[float], None] = lambda s: None
) -> Result:
    """Return the call's result, or raise `SilenceError`. Meanwhile, `on_silence` is told how long it has taken."""
    task = start_task(call)
    silence = SilenceTimer(limit_s, _TICK_S)
    try:
        while not silence.has_expired:
            await asyncio.wait([task], timeout=silence.tick_s)
            if task.done():
                return task.result()
            silence.tick()
            on_silence(silence.silent_s)
        raise SilenceError(f"{name} was silent for {limit_s:g} s")
    finally:
        task.cancel()


async def watch_process(name: str, process: Process) -> NoReturn:
    """Raise once a process that is starting has died or frozen."""
    while True:
        await asyncio.sleep(_TICK_S)
        await answer_within(name, process.pid(), START_TIMEOUT_S)


async def watch_progress(name: str, process: Process, activity: str, limit_s: float) -> NoReturn:
    """Raise once a process has loaded nothing for `limit_s`. A load that keeps advancing may take any time."""
    stall = SilenceTimer(limit_s, _TICK_S)
    while stall.silent_s < limit_s:
        await asyncio.sleep(stall.tick_s)
        stall.tick()
        stall.note_progress(await answer_within(name, process.progress(), START_TIMEOUT_S))
    raise SilenceError(f"{name} made no progress in {activity} for {limit_s:g} s (stall_timeout_s)")


async def check_version(name: str, process: Process, host: str) -> None:
    version = await process.version()
    if version != __version__:
        raise ConfigError(
            f"{name} is refused: its node {host} has Moesaic {version}, and this cluster runs {__version__}"
        )


async def fetch_checkpoint(
    name: str, process: Process, config: Config, settings: DeploymentSettings | WorkerSettings
) -> Path:
    """Return the process's own copy of the folder, which may take a download, or lie on a mount that hangs."""
    needs_weights = isinstance(settings, WorkerSettings)
    files = list(settings.digests or ())
    return await first_of(
        process.fetch(config.model, settings.folder, needs_weights, config.stall_timeout_s, files),
        watch_progress(name, process, "fetching the checkpoint", config.stall_timeout_s),
    )


def describe_loss(name: str, error: MoesaicError) -> str:
    """Return one line for `status`. The log has the whole of a traceback."""
    first, *others = str(error).removeprefix(f"{name}: ").strip().split("\n")
    if first.startswith(f"{name} "):
        first = f"it{first.removeprefix(name)}"
    return " ".join([f"{name} was lost:", first, *others[-1:]])
