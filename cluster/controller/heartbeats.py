"""The controller's own heartbeats. Ray is slow to notice a host that is cut off, and never notices a frozen one."""

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.waits import Result, first_of, start
from moesaic.cluster.runtime.actors import Actor
from moesaic.protos.contracts.settings import DeploymentSettings, WorkerSettings
from moesaic.protos.errors import MoesaicError, UnavailableError

PROCESS_START_TIMEOUT_S = 180
_TICK_S = 0.5


class SilenceError(UnavailableError):
    pass


async def answer_within(
    title: str, call: Coroutine[Any, Any, Result], limit_s: float, on_silence: Callable[[float], None] = lambda s: None
) -> Result:
    """Silence is counted in ticks, so that a pause of this process is not held against the host."""
    task, silent_s = start(call), 0.0
    try:
        while not (await asyncio.wait([task], timeout=_TICK_S))[0]:
            silent_s += _TICK_S
            on_silence(silent_s)
            if silent_s > limit_s:
                raise SilenceError(f"{title} was silent for {limit_s:g} s")
        return task.result()
    finally:
        task.cancel()


async def watch_process(title: str, actor: Actor) -> NoReturn:
    """Raises once a host that is starting has died or frozen."""
    while True:
        await asyncio.sleep(_TICK_S)
        await answer_within(title, actor.host("pid"), PROCESS_START_TIMEOUT_S)


async def watch_progress(title: str, actor: Actor, activity: str, limit_s: float) -> NoReturn:
    """Raises once a host has loaded nothing for `limit_s`. A load that keeps advancing may take any time."""
    last_count, stalled_s = None, 0.0
    while stalled_s < limit_s:
        await asyncio.sleep(_TICK_S)
        count = await answer_within(title, actor.host("progress"), PROCESS_START_TIMEOUT_S)
        stalled_s = stalled_s + _TICK_S if count == last_count else 0.0
        last_count = count
    raise SilenceError(f"{title} made no progress in {activity} for {limit_s:g} s (stall_timeout_s)")


async def fetch_checkpoint(
    title: str, actor: Actor, config: Config, settings: DeploymentSettings | WorkerSettings
) -> Path:
    """The host's own copy of the folder, which may take a download, or lie on a mount that hangs."""
    needs_weights = isinstance(settings, WorkerSettings)
    files = list(settings.digests or ())
    own_folder: Path = await first_of(
        actor.host("fetch", config.model, settings.folder, needs_weights, config.stall_timeout_s, files),
        watch_progress(title, actor, "fetching the checkpoint", config.stall_timeout_s),
    )
    return own_folder


def describe_loss(name: str, error: MoesaicError) -> str:
    """One line, for `status`. The log has the whole of a traceback."""
    first, *others = str(error).removeprefix(f"{name}: ").strip().split("\n")
    if first.startswith(f"{name} "):
        first = f"it{first.removeprefix(name)}"
    return " ".join([f"{name} was lost:", first, *others[-1:]])
