"""Telling a process what should be, without waiting for it, since it may be frozen."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from moesaic.cluster.controller.processes.interfaces import Args, Method, Process
from moesaic.protos.errors import MoesaicError

_RETRY_S = 0.5


class Updates:
    """The calls that keep one process up to date. Only the latest arguments of each method are sent, and only once."""

    def __init__(self) -> None:
        self._latest: dict[Callable[..., None], tuple[object, ...]] = {}
        self._sent: dict[Callable[..., None], tuple[object, ...]] = {}
        self._changed = asyncio.Event()

    @property
    def are_delivered(self) -> bool:
        return bool(self._latest) and self._latest == self._sent

    def is_delivered(self, method: Callable[..., None]) -> bool:
        return method in self._sent and self._sent[method] == self._latest[method]

    def set(self, method: Method[Args, None], /, *args: Args.args, **_: Args.kwargs) -> None:
        if self._latest.get(method) != args:
            self._latest[method] = args
            self._changed.set()

    async def keep_sending(self, process: Process, on_sent: Callable[[], None] = lambda: None) -> NoReturn:
        """Call the methods one at a time, in the order in which they were first set."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                for method, arguments in list(self._latest.items()):
                    if self._sent.get(method) != arguments:
                        self._sent.pop(method, None)  # a call that fails may still have taken effect
                        await process.call(method, *arguments)
                        self._sent[method] = arguments
                on_sent()
            except MoesaicError:  # the process's supervisor finds out whether it is dead
                await asyncio.sleep(_RETRY_S)
                self._changed.set()
