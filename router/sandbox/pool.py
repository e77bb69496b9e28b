"""Running tasks in children, so that quick ones never wait behind slow ones."""

import asyncio
import contextlib
import enum
import os
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from moesaic.protos.errors import InvalidRequestError, UnavailableError
from moesaic.router.sandbox.children import ROOT, Child, ProcessSocket
from moesaic.router.sandbox.processes import Outcome, Task

QUICK_CPU_S = 0.25
MOST_CPU_S = 10.0


class TaskKind(enum.Enum):
    """The kind of a task. Each kind has its own queue. A task that exceeds QUICK_CPU_S starts again as a slow one."""

    PLAIN = enum.auto()
    GRAMMAR = enum.auto()
    SLOW = enum.auto()


class Sandbox:
    """A pool of child processes that run tasks. It belongs to one event loop.

    Cancelling a call kills the child that works on it.
    """

    def __init__(self, memory_bytes: int) -> None:
        """A child may take `memory_bytes` more than its template has."""
        self._memory_bytes = memory_bytes
        slots_per_kind = max(1, min(4, len(os.sched_getaffinity(0)) // 4))
        self._slots = {kind: asyncio.Semaphore(slots_per_kind) for kind in TaskKind}
        # A tenant queues for no more slots than there are, so tenants take turns.
        self._tenant_slots: defaultdict[tuple[TaskKind, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(slots_per_kind)
        )
        self._template_setup = self._pickle_setup(object)
        self._template: ProcessSocket | None = None
        self._template_lock = asyncio.Lock()
        self._idle: list[Child] = []
        self._is_closed = False
        ROOT.control()

    async def load(self, build_state: Callable[[], object]) -> None:
        """Tasks that start after this are given what `build_state` returns, which is called in the template."""
        setup = await asyncio.to_thread(self._pickle_setup, build_state)
        async with self._template_lock:
            self._template_setup = setup
            self._end_template()
        self._idle.append(await self._take_child())

    async def run(self, task: Task, kind: TaskKind, tenant: str) -> Any:
        if kind is not TaskKind.SLOW:
            with contextlib.suppress(TimeoutError, ConnectionError):
                return self._value(await self._attempt(task, kind, tenant))
        try:
            if kind is TaskKind.SLOW:  # it gets two tries too, since something else may have killed the first child
                with contextlib.suppress(ConnectionError):
                    return self._value(await self._attempt(task, kind, tenant))
            return self._value(await self._attempt(task, TaskKind.SLOW, tenant))
        except TimeoutError:
            raise InvalidRequestError(
                f"the request is too complex: preparing it takes more than {MOST_CPU_S:g} s of processor time"
            ) from None
        except ConnectionError:
            raise self._too_large() from None

    def close(self) -> None:
        self._is_closed = True
        self._end_template()

    def _pickle_setup(self, build_state: Callable[[], object]) -> bytes:
        """What a template process starts from. It is kept, so that a new one reads no file that may have changed."""
        return pickle.dumps((build_state, self._memory_bytes, MOST_CPU_S))

    def _value(self, outcome: Outcome) -> Any:
        if outcome.error:
            raise self._too_large() if isinstance(outcome.error, MemoryError) else outcome.error
        return outcome.value

    def _too_large(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"the request is too complex: preparing it takes more than {self._memory_bytes >> 20} MiB of memory,"
            " or overflows the stack"
        )

    async def _attempt(self, task: Task, kind: TaskKind, tenant: str) -> Outcome:
        async with self._tenant_slots[kind, tenant], self._slots[kind]:
            child = await self._take_child()
            try:
                outcome = await child.run(task, MOST_CPU_S if kind is TaskKind.SLOW else QUICK_CPU_S)
            except BaseException:
                child.kill()
                raise
            if outcome.should_be_replaced or child.template is not self._template:
                child.kill()
            else:
                self._idle.append(child)
            return outcome

    async def _take_child(self) -> Child:
        while self._idle:
            if (child := self._idle.pop()).connection.is_open():
                return child
            child.kill()
        try:
            # Shielded, so that clients that keep leaving cannot keep a template from starting.
            return await Child.fork(await asyncio.shield(self._running_template()))
        except OSError as error:
            raise UnavailableError(f"the router cannot start a process to prepare the request: {error}") from None

    async def _running_template(self) -> ProcessSocket:
        async with self._template_lock:
            if self._is_closed:
                raise UnavailableError("the cluster is stopping")
            if not (self._template and self._template.is_open()):
                self._end_template()
                template = ProcessSocket(ROOT.control())
                await template.send(self._template_setup)
                await template.receive()
                self._template = template
            return self._template

    def _end_template(self) -> None:
        while self._idle:
            self._idle.pop().kill()
        if self._template:
            self._template.socket.close()
        self._template = None
