"""The router's ends of the sockets to the root, a fork server and its children."""

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from typing import Any, Self

import psutil

from moesaic.router.sandbox.processes import LENGTH, Outcome

# What the root imports for all fork servers.
_MODULES = [
    "moesaic.router.core.preparer",
    "moesaic.router.api.openai.bodies",
    "transformers.tokenization_utils_tokenizers",
]
_ENVIRONMENT = {  # a process with threads cannot be forked safely
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "RUST_BACKTRACE": "0",
}
_SHORTEST_WAIT_S = 0.02


class _Root:
    """The root process, which all sandboxes of this process share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def control(self) -> socket.socket:
        """The socket to the root. If the root is not running, this starts it, without waiting for it."""
        with self._lock:
            if not self._running or self._running[0].poll() is not None:
                ours, theirs = socket.socketpair()
                with theirs:
                    self._running = self._start(theirs.fileno()), ours
            return self._running[1]

    def _start(self, descriptor: int) -> "subprocess.Popen[bytes]":
        program = f"from moesaic.router.sandbox.processes import run_root; run_root({descriptor}, {_MODULES})"
        return subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=[descriptor],
            start_new_session=True,  # Ctrl-C is for the router, which still has requests to finish
        )


ROOT = _Root()


class ProcessSocket:
    """A socket to a forked process. Its methods raise ConnectionError once that process is gone."""

    def __init__(self, parent: socket.socket) -> None:
        """Ask the process behind `parent` to fork."""
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        with theirs:
            socket.send_fds(parent, [b"."], [theirs.fileno()])

    async def send(self, message: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.socket, LENGTH.pack(len(message)) + message)

    async def receive(self) -> Any:
        [length] = LENGTH.unpack(await self._read(LENGTH.size))
        return pickle.loads(await self._read(length))

    def is_open(self) -> bool:
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def _read(self, length: int) -> memoryview:
        whole = rest = memoryview(bytearray(length))
        while rest:
            try:
                count = self.socket.recv_into(rest)
            except BlockingIOError:
                count = await asyncio.get_running_loop().sock_recv_into(self.socket, rest)
            if not count:
                raise ConnectionResetError("the process has ended")
            rest = rest[count:]
        return whole


class Child:
    """A child process, which runs one task at a time."""

    def __init__(self, fork_server: ProcessSocket, connection: ProcessSocket, process: psutil.Process) -> None:
        self.fork_server = fork_server
        self.connection = connection
        self._process = process
        self._cpu_s = 0.0  # when its last task ended

    @classmethod
    async def fork(cls, fork_server: ProcessSocket) -> Self:
        connection = ProcessSocket(fork_server.socket)
        try:
            return cls(fork_server, connection, psutil.Process(await connection.receive()))
        except psutil.NoSuchProcess:
            raise ConnectionResetError("the process has ended") from None

    async def run(self, task: object, cpu_limit_s: float) -> Outcome:
        """Run a task, or raise TimeoutError. The limit is on processor time, so a busy machine is no stricter."""
        try:
            async with asyncio.timeout(None) as deadline:
                self._watch_later(deadline, cpu_limit_s, cpu_limit_s)
                await self.connection.send(pickle.dumps(task))
                outcome: Outcome = await self.connection.receive()
        finally:
            self._timer.cancel()
        self._cpu_s = outcome.cpu_s
        return outcome

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        self.connection.socket.close()

    def _watch_later(self, deadline: asyncio.Timeout, cpu_limit_s: float, wait_s: float) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(max(wait_s, _SHORTEST_WAIT_S), self._watch, deadline, cpu_limit_s)

    def _watch(self, deadline: asyncio.Timeout, cpu_limit_s: float) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):  # the socket reports that
            times = self._process.cpu_times()
            if (left_s := cpu_limit_s - (times.user + times.system - self._cpu_s)) > 0:
                self._watch_later(deadline, cpu_limit_s, left_s)
            else:
                deadline.reschedule(0)
