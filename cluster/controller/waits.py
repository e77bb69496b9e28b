"""Waiting on several things at once."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


def start(call: Coroutine[Any, Any, Result]) -> "asyncio.Task[Result]":
    """A task whose outcome nobody may be left to ask for."""
    task = asyncio.create_task(call)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task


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
