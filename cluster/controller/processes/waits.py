"""Waiting for a condition, for the first of several things, or for an answer with a limit on silence."""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any, NoReturn

from moesaic.cluster.controller.processes.interfaces import Args, HostApi, Process, Result
from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.silence import SilenceTimer

START_TIMEOUT_S = 180
_TICK_S = 0.5


class SilenceError(UnavailableError):
    """A process was silent or stalled. Ray is slow to notice one that is cut off, and never notices a frozen one."""


def now_s() -> float:
    """The event loop's clock, which is the only one that the controller's decisions use."""
    return asyncio.get_running_loop().time()


class Changes:
    """The signal that the cluster's state has changed. Whoever changes something that others wait for must notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    def notify_at(self, time_s: float) -> None:
        asyncio.get_running_loop().call_at(time_s, self.notify)

    async def next(self, after_s: float = 0) -> None:
        """Wait for the next change, but for at least `after_s`."""
        earliest_s = now_s() + after_s
        await self._event.wait()
        if now_s() < earliest_s:
            await asyncio.sleep(earliest_s - now_s())

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


def start_task(call: Coroutine[Any, Any, Result]) -> "asyncio.Task[Result]":
    """Start a task whose failure is not logged if nobody is left to ask for its result."""
    task = asyncio.create_task(call)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task


async def first_of(*calls: Coroutine[Any, Any, Result]) -> Result:
    """Return or raise as the first call to end does, and cancel the others."""
    tasks = list(map(start_task, calls))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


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


async def watch_progress(process: Process, activity: str = "", limit_s: float = math.inf) -> NoReturn:
    """Raise once a process has died, frozen or loaded nothing for `limit_s`. A load that advances may take any time."""
    stall = SilenceTimer(limit_s, _TICK_S)
    while stall.silent_s < limit_s:
        await asyncio.sleep(stall.tick_s)
        stall.tick()
        stall.note_progress(await answer_within(process.name, process.call(HostApi.progress), START_TIMEOUT_S))
    raise SilenceError(f"{process.name} made no progress in {activity} for {limit_s:g} s (stall_timeout_s)")


class _DaemonThreads(Executor):
    """Unlike a pool's threads, they do not keep the process alive, since a download may take hours."""

    def submit(self, work: Callable[Args, Result], /, *args: Args.args, **options: Args.kwargs) -> Future[Result]:
        outcome: Future[Result] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work(*args, **options))
                except Exception as error:
                    outcome.set_exception(error)

        threading.Thread(target=run, name="background", daemon=True).start()
        return outcome


async def in_background(work: Callable[[], Result]) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_DaemonThreads(), work)
