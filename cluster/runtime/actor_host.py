"""The Ray actor that hosts a router or a worker, so that those need to know nothing of Ray."""

import gc
import importlib
import os
import pickle
import resource
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from moesaic.cluster.controller.processes.control_api import SupersededError
from moesaic.cluster.download.model_folder import local_copy
from moesaic.cluster.runtime.actor_classes import ROUTER
from moesaic.protos.process.logs import queue_printing, start_logging
from moesaic.protos.process.progress import progress_count
from moesaic.protos.version import __version__

# Ray puts a value of over 100 KB in its object store, which is small, and spills to disk. A vocabulary would fill it
# and keys must stay out of it, so these travel in pieces that go straight from one process to the other.
PIECE_BYTES = 90_000


def exit_with_raylet() -> None:
    """End this process when its raylet has died. Ray would let it live on, with all its memory."""
    raylet = os.getppid()

    def watch() -> None:
        while os.getppid() == raylet:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, name="watch raylet", daemon=True).start()


class ActorHost:
    """The actor's side of `Process`. Each call names its controller's epoch, and an older controller is refused."""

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
        self._replies: dict[str | None, bytes] = {}  # by method, while their pieces are being fetched
        self._epoch = 0
        self._epoch_changed = threading.Condition()

    def __repr__(self) -> str:
        return self._name  # Ray puts it before each line that it forwards to the terminal

    def pid(self, epoch: int) -> int:
        self._check_epoch(epoch)
        return os.getpid()

    def version(self, epoch: int) -> str:
        """Controllers of every version call this and `pid`, so neither may change."""
        return __version__

    def fetch(
        self, epoch: int, model: str, folder: Path, weights: bool, stall_timeout_s: float, files: list[str]
    ) -> Path:
        self._check_epoch(epoch)
        return local_copy(model, folder, weights, stall_timeout_s, files)

    def receive(self, epoch: int, piece: bytes) -> None:
        """Take a piece of the pickled arguments for `create`. The first argument is the settings."""
        self._check_epoch(epoch)
        self._received += piece

    def create(self, epoch: int, log_level: str, log_file: Path | None) -> None:
        self._check_epoch(epoch)
        queue_printing(self._name)
        start_logging(self._name, log_level, log_file)
        self._settings, *arguments = pickle.loads(self._received)
        self._received.clear()
        self._object = self._class(self._settings, *arguments)
        gc.freeze()  # so that no collection stalls a step to look through all that is loaded
        gc.enable()

    def progress(self, epoch: int) -> int:
        self._check_epoch(epoch)
        return progress_count()

    def info(self, epoch: int) -> Any:
        self._check_epoch(epoch)
        return self._object.info if self._object else None

    def reply_piece(self, epoch: int, offset: int, method: str | None) -> bytes:
        """Return a piece of the pickled result of a method, or else of the settings. Only the last piece is short."""
        self._check_epoch(epoch)
        if not offset:
            self._replies[method] = pickle.dumps(self.call(epoch, method) if method else self._settings)
        piece = self._replies[method][offset : offset + PIECE_BYTES]
        if len(piece) < PIECE_BYTES:
            del self._replies[method]
        return piece

    def call(self, epoch: int, method: str, *arguments: Any) -> Any:
        self._check_epoch(epoch)
        return getattr(self._object, method)(*arguments)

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
