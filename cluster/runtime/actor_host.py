"""The Ray actor that hosts a router or a worker, which know nothing of Ray, and the controller's handle on it."""

import asyncio
import gc
import importlib
import logging
import os
import pickle
import resource
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

from ray.exceptions import RayError, RayTaskError

from moesaic.cluster.config.schema import LogConfig
from moesaic.cluster.controller.processes.interfaces import PIECE_BYTES, Args, HostApi, Method, Result, SupersededError
from moesaic.cluster.download.model_folder import local_copy
from moesaic.cluster.machine.binding import Binding
from moesaic.cluster.machine.numa import NumaNode
from moesaic.cluster.runtime.actor_classes import ROUTER
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.process.logs import log_warning, queue_printing, start_logging
from moesaic.protos.process.silence import progress_count
from moesaic.protos.version import __version__

logger = logging.getLogger(__name__)

_NOTABLE_BYTES = 1 << 30  # outside its NUMA nodes. What a process imports before it is bound is far less.


def exit_with_raylet(after_s: float = 0) -> None:
    """End this process when its raylet has died. Ray would let it live on, with all its memory."""
    raylet = os.getppid()

    def watch() -> None:
        while os.getppid() == raylet:
            time.sleep(1)
        time.sleep(after_s)
        os._exit(1)

    threading.Thread(target=watch, name="watch raylet", daemon=True).start()


def restore_home(home: str | None) -> None:
    """Set the user's HOME again. An embedded Ray starts its processes with another one."""
    if home:
        os.environ["HOME"] = home


class ActorHost:
    """The actor's side of `Process`. Controllers of every version use `call` for `pid` and `version`: keep those."""

    def __init__(self, name: str, class_path: str, home: str | None) -> None:
        exit_with_raylet()
        restore_home(home)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 are too few for a router
        self._name = name
        if class_path == ROUTER:  # it runs no model code, but transformers imports torch if it can: 2 s and 200 MB
            sys.modules["torch"] = None  # type: ignore[assignment]
        gc.disable()  # collections take a fifth of the import time, and find nothing
        module, _, class_name = class_path.partition(":")
        self._class = getattr(importlib.import_module(module), class_name)
        self._object: Any = None
        self._settings: Any = None
        self._binding: Binding | None = None
        self._received = bytearray()
        self._replies: dict[str, bytes] = {}  # by method, while their pieces are being fetched
        self._epoch = 0
        self._epoch_changed = threading.Condition()

    def __repr__(self) -> str:
        return self._name  # Ray puts it before each line that it forwards to the terminal

    def call(self, epoch: int, method: str, *arguments: Any) -> Any:
        """Call a method of this host, or else of the object in it. An older controller is refused."""
        self._check_epoch(epoch)
        if self._binding:  # Ray's threads are older than the binding
            self._binding.include_this_thread()
        return getattr(self if hasattr(ActorHost, method) else self._object, method)(*arguments)

    def pid(self) -> int:
        return os.getpid()

    def version(self) -> str:
        return __version__

    def bind(self, nodes: Sequence[NumaNode]) -> tuple[str, str]:
        self._binding = Binding(nodes)
        return str(self._binding), self._binding.refusal

    def fetch(self, model: str, folder: Path, weights: bool, stall_timeout_s: float, files: list[str]) -> Path:
        return local_copy(model, folder, weights, stall_timeout_s, files)

    def receive(self, piece: bytes) -> None:
        """Take a piece of the pickled arguments for `create`. The first argument is the settings."""
        self._received += piece

    def create(self, log_level: str, log_file: Path | None) -> None:
        queue_printing(self._name)
        start_logging(self._name, log_level, log_file)
        self._settings, *arguments = pickle.loads(self._received)
        self._received.clear()
        self._object = self._class(self._settings, *arguments)
        gc.freeze()  # so that no collection stalls a step to look through all that is loaded
        gc.enable()
        if self._binding and (far_bytes := self._binding.bytes_elsewhere()) > _NOTABLE_BYTES:
            log_warning(logger, "its NUMA nodes were full, so it has memory on others", size=format_size(far_bytes))

    def progress(self) -> int:
        return progress_count()

    def info(self) -> Any:
        return self._object.info if self._object else None

    def settings(self) -> Any:
        return self._settings

    def reply_piece(self, epoch: int, method: str, offset: int, *arguments: Any) -> bytes:
        """Return a piece of the pickled result of a method. Only the last piece is short."""
        if not offset:
            self._replies[method] = pickle.dumps(self.call(epoch, method, *arguments))
        piece = self._replies[method][offset : offset + PIECE_BYTES]
        if len(piece) < PIECE_BYTES:
            del self._replies[method]
        return piece

    def wait_for_ever(self, epoch: int | None) -> NoReturn:
        """This call fails when the actor dies. Given an epoch, it also fails once a later controller has called."""
        with self._epoch_changed:
            while True:
                if epoch is not None:
                    self._check_epoch(epoch)
                self._epoch_changed.wait()

    def _check_epoch(self, epoch: int) -> None:
        with self._epoch_changed:
            if epoch < self._epoch:
                raise SupersededError(f"{self._name} follows controller {self._epoch}, not {epoch}")
            if epoch > self._epoch:
                self._epoch = epoch
                self._epoch_changed.notify_all()


_: type[HostApi] = ActorHost  # so that mypy compares the two


class ActorHandle:
    """A `Process` that is a Ray actor. `actor` resolves once Ray knows of it."""

    def __init__(self, name: str, actor: "asyncio.Future[Any]", epoch: int) -> None:
        self.name = name
        self._title = "the router" if name == "router" else name
        self._actor = actor
        self._epoch = epoch

    async def create(self, log: LogConfig, api: Callable[Args, Any], /, *args: Args.args, **_: Args.kwargs) -> None:
        pickled = pickle.dumps(args)
        for offset in range(0, len(pickled), PIECE_BYTES):
            await self.call(ActorHost.receive, pickled[offset : offset + PIECE_BYTES])
        await self.call(ActorHost.create, log.level, log.file)

    async def call(self, method: Method[Args, Result], /, *args: Args.args, **_: Args.kwargs) -> Result:
        actor = await asyncio.shield(self._actor)
        return cast(Result, await result_of(self._title, actor.call.remote(self._epoch, method.__name__, *args)))

    async def call_in_pieces(self, method: Method[Args, Result], /, *args: Args.args, **_: Args.kwargs) -> Result:
        pickled = bytearray()
        while True:
            piece = await self.call(ActorHost.reply_piece, self._epoch, method.__name__, len(pickled), *args)
            pickled += piece
            if len(piece) < PIECE_BYTES:
                return cast(Result, pickle.loads(pickled))

    async def raise_when_lost(self) -> NoReturn:
        await self.call(ActorHost.wait_for_ever, self._epoch)


async def result_of(title: str, call: Awaitable[Result]) -> Result:
    """Return the result of a Ray call, or raise its failure as one line."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, SupersededError):
            raise error.cause from None
        if isinstance(error.cause, MoesaicError):
            raise type(error.cause)(f"{title}: {error.cause}") from None
        raise MoesaicError(f"{title} failed:\n{error}") from None
    except RayError as error:
        cause = str(error).strip().splitlines()[-1]
        detail = "" if "unexpectedly exits with a connection error" in cause else f": {cause:.300}"  # Ray only guesses
        raise UnavailableError(f"{title} has died{detail}") from None
