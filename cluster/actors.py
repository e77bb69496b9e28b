"""The one kind of Ray actor: a host for a router or a worker, which know nothing of Ray."""

import asyncio
import contextlib
import gc
import importlib
import os
import resource
import sys
import threading
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from moesaic.cluster.hosted import ROUTER
from moesaic.cluster.hub import local_copy
from moesaic.protos.errors import ConfigError, MoesaicError, UnavailableError
from moesaic.protos.logs import queue_printing, start_logging
from moesaic.protos.version import __version__


class SupersededError(Exception):
    """A later controller has taken over."""


class Host:
    """Each call names its controller's epoch, and one from an older controller is refused."""

    def __init__(self, name: str, class_path: str, home: str | None) -> None:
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

    def fetch(self, epoch: int, model: str, folder: Path, weights: bool, stall_timeout_s: float) -> Path:
        self._admit(epoch)
        return local_copy(model, folder, weights, stall_timeout_s)

    def create(self, epoch: int, log_level: str, log_file: Path | None, *arguments: Any) -> None:
        self._admit(epoch)
        queue_printing(self._name)
        start_logging(self._name, log_level, log_file)
        self._object = self._class(*arguments)
        gc.freeze()  # so that no collection stalls a step to look through all that is loaded
        gc.enable()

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
        self._title, self._handle, self._epoch = title, handle, epoch
        self._news: dict[str, tuple[object, ...]] = {}
        self._telling: dict[str, asyncio.Task[None]] = {}

    async def host(self, method: str, *arguments: object) -> Any:
        return await outcome(self._title, getattr(self._handle, method).remote(self._epoch, *arguments))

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


class Cast:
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
        return self._actor(name, ray.remote(Host).options(**options).remote(name, class_path, self._home))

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
