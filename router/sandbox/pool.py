"""Running tasks in children, so that quick ones never wait behind slow ones."""

import asyncio
import contextlib
import enum
import os
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple, cast

from moesaic.protos.errors import InvalidRequestError, UnavailableError
from moesaic.router.sandbox.children import ROOT, Child, ProcessSocket

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

QUICK_CPU_S = 0.25
MOST_CPU_S = 10.0


class TaskKind(enum.Enum):
    """The kind of a task. Each kind has its own queue. A task that exceeds QUICK_CPU_S starts again as a slow one."""

    PLAIN = enum.auto()
    GRAMMAR = enum.auto()
    SLOW = enum.auto()


class Sandbox:
    """A pool of child processes that run tasks, for one event loop. Cancelling a call kills the child that runs it."""

    def __init__(self, memory_bytes: int) -> None:
        """A child may take `memory_bytes` more than its fork server has."""
        self._memory_bytes = memory_bytes
        slots_per_kind = max(1, min(4, len(os.sched_getaffinity(0)) // 4))
        self._slots = {kind: asyncio.Semaphore(slots_per_kind) for kind in TaskKind}
        # A tenant queues for no more slots than there are, so tenants take turns.
        self._tenant_slots: defaultdict[tuple[TaskKind, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(slots_per_kind)
        )
        self._fork_server_setup = self._pickle_setup(object)
        self._fork_server: ProcessSocket | None = None
        self._fork_server_lock = asyncio.Lock()
        self._idle: list[Child] = []
        self._is_closed = False
        ROOT.control()

    async def load(self, build_state: Callable[[], object]) -> None:
        """Tasks that start after this are given what `build_state` returns, which is called in the fork server."""
        setup = await asyncio.to_thread(self._pickle_setup, build_state)
        async with self._fork_server_lock:
            self._fork_server_setup = setup
            self._end_fork_server()
        self._idle.append(await self._take_child())

    async def run(
        self, kind: TaskKind, tenant: str, function: Callable[[Any, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Call `function` in a child, with the loaded state and then the arguments."""
        # A slow task gets two tries too, since something else may have killed the first child.
        retried = (ConnectionError,) if kind is TaskKind.SLOW else (ConnectionError, TimeoutError)
        try:
            with contextlib.suppress(*retried):
                return await self._attempt(kind, tenant, function, arguments)
            return await self._attempt(TaskKind.SLOW, tenant, function, arguments)
        except TimeoutError:
            excess = f"{MOST_CPU_S:g} s of processor time"
        except (ConnectionError, MemoryError):
            excess = f"{self._memory_bytes >> 20} MiB of memory, or overflows the stack"
        raise InvalidRequestError(f"the request is too complex: preparing it takes more than {excess}")

    def close(self) -> None:
        self._is_closed = True
        self._end_fork_server()

    def _pickle_setup(self, build_state: Callable[[], object]) -> bytes:
        """What a fork server starts from. It is kept, so that a new one reads no file that may have changed."""
        return pickle.dumps((build_state, self._memory_bytes, MOST_CPU_S))

    async def _attempt(self, kind: TaskKind, tenant: str, function: Callable[..., Result], arguments: object) -> Result:
        async with self._tenant_slots[kind, tenant], self._slots[kind]:
            child = await self._take_child()
            try:
                outcome = await child.run((function, arguments), MOST_CPU_S if kind is TaskKind.SLOW else QUICK_CPU_S)
            except BaseException:
                child.kill()
                raise
            if outcome.should_be_replaced or child.fork_server is not self._fork_server:
                child.kill()
            else:
                self._idle.append(child)
        if outcome.error:
            raise outcome.error
        return cast(Result, outcome.value)

    async def _take_child(self) -> Child:
        while self._idle:
            if (child := self._idle.pop()).connection.is_open():
                return child
            child.kill()
        try:
            # Shielded, so that clients that keep leaving cannot keep a fork server from starting.
            return await Child.fork(await asyncio.shield(self._running_fork_server()))
        except OSError as error:
            raise UnavailableError(f"the router cannot start a process to prepare the request: {error}") from None

    async def _running_fork_server(self) -> ProcessSocket:
        async with self._fork_server_lock:
            if self._is_closed:
                raise UnavailableError("the cluster is stopping")
            if not (self._fork_server and self._fork_server.is_open()):
                self._end_fork_server()
                fork_server = ProcessSocket(ROOT.control())
                await fork_server.send(self._fork_server_setup)
                await fork_server.receive()
                self._fork_server = fork_server
            return self._fork_server

    def _end_fork_server(self) -> None:
        while self._idle:
            self._idle.pop().kill()
        if self._fork_server:
            self._fork_server.socket.close()
        self._fork_server = None
