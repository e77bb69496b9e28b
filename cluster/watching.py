"""The controller's own heartbeats. Ray is slow to notice a host that is cut off, and never notices a frozen one."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from moesaic.cluster.tasks import Result, start
from moesaic.protos.errors import UnavailableError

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
