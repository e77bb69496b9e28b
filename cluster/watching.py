"""The controller's own heartbeats. Ray is slow to notice a host that is cut off, and never notices a frozen one."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from moesaic.protos.errors import UnavailableError

Result = TypeVar("Result")

PROCESS_START_TIMEOUT_S = 180
_TICK_S = 0.5


class SilenceError(UnavailableError):
    pass


def start(call: Coroutine[Any, Any, Result]) -> "asyncio.Task[Result]":
    """A task whose outcome nobody may be left to ask for."""
    task = asyncio.create_task(call)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task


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


async def first_of(*calls: Coroutine[Any, Any, Any]) -> Any:
    """The outcome of the first to end. The others are cancelled."""
    tasks = list(map(start, calls))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def until(condition: Callable[[], object], interval_s: float = 0.05) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(interval_s)
