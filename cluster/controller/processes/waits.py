"""Waiting for a condition, or for the first of several things."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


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
        """Notify later, for a condition that depends on the time."""
        asyncio.get_running_loop().call_at(time_s, self.notify)

    async def next(self) -> None:
        await self._event.wait()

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
