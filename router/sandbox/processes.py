"""What runs in the root, the fork servers and the children."""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from moesaic.protos.errors import MoesaicError

LENGTH = struct.Struct("<Q")  # comes before each pickled message
_STACK_BYTES = 8 << 20  # far less than a worker has, so a grammar that fits here fits there
_MAX_GROWTH_BYTES = 48 << 20


@dataclass(frozen=True)
class Outcome:
    """What a child sends back for a task: its value or its error."""

    value: Any = None
    error: Exception | None = None
    cpu_s: float = 0.0  # that the child has used since its start
    should_be_replaced: bool = False  # because the child holds much memory


def run_root(descriptor: int, modules: list[str]) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would import it
    for module in modules:
        importlib.import_module(module)
    _fork_for_each_socket(socket.socket(fileno=descriptor), _run_fork_server)


def _fork_for_each_socket(control: socket.socket, run: Callable[[socket.socket], None]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody has to wait for the children
    gc.freeze()  # a collection in a child would copy every page that holds an object
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if not os.fork():
                control.close()
                try:
                    run(socket.socket(fileno=descriptors[0]))
                except (EOFError, ConnectionError):
                    pass
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            os.close(descriptors[0])


def _run_fork_server(control: socket.socket) -> None:
    build_state, memory_bytes, most_cpu_s = _receive(control)
    state = build_state()
    del build_state
    _send(control, None)
    _fork_for_each_socket(control, functools.partial(_run_child, state, memory_bytes, most_cpu_s))


def _run_child(state: object, memory_bytes: int, most_cpu_s: float, connection: socket.socket) -> None:
    process = psutil.Process()
    start = process.memory_info()
    _lower_limit(resource.RLIMIT_DATA, start.data + memory_bytes)
    _lower_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a client must not be able to fill the log
    _send(connection, process.pid)
    while True:
        function, arguments = _receive(connection)
        signal.setitimer(signal.ITIMER_PROF, 2 * most_cpu_s)  # in case the router is gone, and cannot kill it
        value, error = _attempt(function, state, *arguments)
        has_grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 > start.rss + _MAX_GROWTH_BYTES
        _send(connection, Outcome(value, error, time.process_time(), has_grown))
        del function, arguments, value, error


def _attempt(function: Callable[..., Any], *arguments: object) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except MoesaicError as error:
        return None, error
    except (MemoryError, RecursionError):
        return None, MemoryError()
    except Exception:
        return None, RuntimeError(traceback.format_exc())


def _lower_limit(kind: int, limit: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))


def _send(connection: socket.socket, value: object) -> None:
    message = pickle.dumps(value)
    connection.sendall(LENGTH.pack(len(message)) + message)


def _receive(connection: socket.socket) -> Any:
    [length] = LENGTH.unpack(_read(connection, LENGTH.size))
    return pickle.loads(_read(connection, length))


def _read(connection: socket.socket, length: int) -> bytes:
    received = connection.recv(length, socket.MSG_WAITALL)
    if len(received) < length:
        raise EOFError
    return received
