"""The one kind of Ray actor: a host for a router or a worker, which know nothing of Ray."""

import asyncio
import contextlib
import gc
import importlib
import os
import pickle
import resource
import sys
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from moesaic.cluster.config.schema import LogConfig
from moesaic.cluster.download.model_folder import local_copy
from moesaic.cluster.runtime.actor_classes import ROUTER
from moesaic.protos.errors import ConfigError, MoesaicError, UnavailableError
from moesaic.protos.process.logs import queue_printing, start_logging
from moesaic.protos.process.progress import progress_count
from moesaic.protos.version import __version__

# Ray puts a value of over 100 KB in its object store, which is small, and spills to disk. A vocabulary would fill it
# and keys must stay out of it, so these travel in pieces that go straight from one process to the other.
_PIECE_BYTES = 90_000


class SupersededError(Exception):
    """A later controller has taken over."""


def exit_with_raylet() -> None:
    """Left to Ray, an actor whose raylet has died can live on, with all its memory."""
    raylet = os.getppid()

    def watch() -> None:
        while os.getppid() == raylet:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, name="watch raylet", daemon=True).start()


class ActorHost:
    """Each call names its controller's epoch, and one from an older controller is refused."""

    def __init__(self, name: str, class_path: str, home: str | None) -> None:
        exit_with_raylet()
        if home:  # an embedded Ray starts its processes with another one
            os.environ["HOME"] = home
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
        self._settings: object = None
        self._received = bytearray()
        self._replies: dict[tuple[object, ...], bytes] = {}  # by method and arguments
        self._epoch = 0
        self._epoch_changed = threading.Condition()

    def __repr__(self) -> str:
        return self._name  # Ray puts it before each line that it forwards to the terminal

    def pid(self, epoch: int) -> int:
        self._admit(epoch)
        return os.getpid()

    def version(self, epoch: int) -> str:
        """Controllers of every version call this and `pid`, so neither may change."""
        return __version__

    def fetch(
        self, epoch: int, model: str, folder: Path, weights: bool, stall_timeout_s: float, files: list[str]
    ) -> Path:
        self._admit(epoch)
        return local_copy(model, folder, weights, stall_timeout_s, files)

    def receive(self, epoch: int, piece: bytes) -> None:
        """A piece of the pickled arguments for `create`, of which the first is the settings."""
        self._admit(epoch)
        self._received += piece

    def create(self, epoch: int, log_level: str, log_file: Path | None) -> None:
        self._admit(epoch)
        queue_printing(self._name)
        start_logging(self._name, log_level, log_file)
        self._settings, *arguments = pickle.loads(self._received)
        self._received.clear()
        self._object = self._class(self._settings, *arguments)
        gc.freeze()  # so that no collection stalls a step to look through all that is loaded
        gc.enable()

    def progress(self, epoch: int) -> int:
        self._admit(epoch)
        return progress_count()

    def settings(self, epoch: int) -> object:
        self._admit(epoch)
        return self._settings

    def reply_piece(self, epoch: int, offset: int, method: str, *arguments: object) -> bytes:
        """A piece of the pickled result of another method. Only the last piece is short."""
        self._admit(epoch)
        key = (method, *arguments)
        if not offset:
            self._replies[key] = pickle.dumps(getattr(self, method)(epoch, *arguments))
        piece = self._replies[key][offset : offset + _PIECE_BYTES]
        if len(piece) < _PIECE_BYTES:
            del self._replies[key]
        return piece

    def get(self, epoch: int, attribute: str) -> Any:
        self._admit(epoch)
        return getattr(self._object, attribute)

    def call(self, epoch: int, method: str, *arguments: Any) -> Any:
        self._admit(epoch)
        return getattr(self._object, method)(*arguments)

    def live(self, epoch: int) -> None:
        """Never returns, so its failure announces the actor's death, or a later controller."""
        with self._epoch_changed:
            while True:
                self._admit(epoch)
                self._epoch_changed.wait()

    def _admit(self, epoch: int) -> None:
        with self._epoch_changed:
            if epoch < self._epoch:
                raise SupersededError(f"{self._name} follows controller {self._epoch}, not {epoch}")
            if epoch > self._epoch:
                self._epoch = epoch
                self._epoch_changed.notify_all()


class Actor:
    """One controller's handle on a host."""

    def __init__(self, title: str, handle: Any, epoch: int) -> None:
        """`title` names it in errors."""
        self.is_killed = False
        self._title, self._handle, self._epoch = title, handle, epoch
        self._news: dict[str, tuple[object, ...]] = {}
        self._telling: dict[str, asyncio.Task[None]] = {}

    async def host(self, method: str, *arguments: object) -> Any:
        return await outcome(self._title, getattr(self._handle, method).remote(self._epoch, *arguments))

    async def host_in_pieces(self, method: str, *arguments: object) -> Any:
        """For a result that is large or secret. The same call must not run twice at once."""
        pickled = bytearray()
        while True:
            piece = await self.host("reply_piece", len(pickled), method, *arguments)
            pickled += piece
            if len(piece) < _PIECE_BYTES:
                return pickle.loads(pickled)

    async def create(self, log: LogConfig, settings: object, *arguments: object) -> None:
        """Construct the router or the worker."""
        pickled = pickle.dumps((settings, *arguments))
        for offset in range(0, len(pickled), _PIECE_BYTES):
            await self.host("receive", pickled[offset : offset + _PIECE_BYTES])
        await self.host("create", log.level, log.file)

    async def check_version(self, host: str) -> None:
        if (version := await self.host("version")) != __version__:
            raise ConfigError(
                f"{self._title} is refused: its node {host} has Moesaic {version}, and this cluster runs {__version__}"
            )

    async def call(self, method: str, *arguments: object) -> Any:
        """A method of the router or the worker."""
        return await self.host("call", method, *arguments)

    def tell(self, method: str, *arguments: object) -> None:
        """Have it called with these arguments, unless it was last time. It never waits, since the host may be frozen,
        and only the latest arguments count.
        """
        if self._news.get(method) != arguments:
            self._news[method] = arguments
            if self.has_heard(method):
                self._telling[method] = asyncio.create_task(self._tell(method))

    def has_heard(self, method: str) -> bool:
        return method not in self._telling or self._telling[method].done()

    def kill(self) -> None:
        self.is_killed = True
        ray.kill(self._handle)

    async def _tell(self, method: str) -> None:
        told = None
        while told is not self._news[method]:
            arguments = self._news[method]
            try:
                await self.call(method, *arguments)
                told = arguments
            except SupersededError:
                return
            except MoesaicError:  # whoever watches the host learns whether it is dead
                del self._news[method]
                return


class ActorFactory:
    """Starts one cluster's hosts, and finds them again."""

    def __init__(self, namespace: str | None, home: str | None, epoch: int) -> None:
        """In a `namespace`, hosts outlive their controller. `home` is what they should set HOME to, if Ray does not
        start them with the user's.
        """
        self._namespace, self._home, self._epoch = namespace, home, epoch

    def start(self, key: str, name: str, class_path: str, node_id: str, memory_bytes: int = 0, gpus: int = 0) -> Actor:
        """Hosts reserve memory and GPUs, but no CPUs: those on one node share its cores, and sleep while they wait."""
        options: dict[str, Any] = {
            "num_cpus": 0,
            "num_gpus": gpus,
            "memory": memory_bytes,
            "max_concurrency": 8,
            "label_selector": {"ray.io/node-id": node_id},
        }
        if self._namespace:
            options |= {"name": key, "namespace": self._namespace, "lifetime": "detached"}
        return self._actor(name, ray.remote(ActorHost).options(**options).remote(name, class_path, self._home))

    def find(self, key: str, name: str) -> Actor | None:
        with contextlib.suppress(ValueError):
            return self._actor(name, ray.get_actor(key, self._namespace)) if self._namespace else None
        return None

    def _actor(self, name: str, handle: Any) -> Actor:
        return Actor("the router" if name == "router" else name, handle, self._epoch)


async def outcome(title: str, call: Any) -> Any:
    """The result of a Ray call. Its failure is raised as one line."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, SupersededError):
            raise error.cause from None
        if isinstance(error.cause, MoesaicError):
            raise type(error.cause)(f"{title}: {error.cause}") from None
        raise MoesaicError(f"{title} failed:\n{error.traceback_str}") from None
    except RayError as error:
        raise UnavailableError(f"{title} has died: {str(error).strip().splitlines()[-1][:300]}") from None
