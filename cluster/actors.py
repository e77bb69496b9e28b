"""The one kind of Ray actor: a host for a router or a worker, which know nothing of Ray."""

import gc
import importlib
import os
import sys
import threading
from pathlib import Path
from typing import Any

import ray

from moesaic.protos.logs import start_logging

ROUTER = "moesaic.router.server:RouterServer"
WORKERS = {
    "attention": "moesaic.workers.attention.worker:AttentionWorker",
    "expert": "moesaic.workers.experts.worker:ExpertWorker",
}


class Host:
    """The class is named, not passed, so that the controller imports neither torch nor transformers."""

    def __init__(self, name: str, class_path: str, home: str | None) -> None:
        if home:  # an embedded Ray starts its processes with another one
            os.environ["HOME"] = home
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        self._name = name
        if class_path == ROUTER:  # it runs no model code, but transformers imports torch if it can: 2 s and 200 MB
            sys.modules["torch"] = None  # type: ignore[assignment]
        gc.disable()  # collections take a fifth of the import time, and find nothing
        module, _, class_name = class_path.partition(":")
        self._class = getattr(importlib.import_module(module), class_name)
        self._object: Any = None

    def __repr__(self) -> str:
        return self._name  # Ray puts it before each line that it forwards to the terminal

    def pid(self) -> int:
        return os.getpid()

    def create(self, log_level: str, log_file: Path | None, *arguments: Any) -> None:
        start_logging(self._name, log_level, log_file)
        self._object = self._class(*arguments)
        gc.freeze()  # so that no collection stalls a step to look through all that is loaded
        gc.enable()

    def get(self, attribute: str) -> Any:
        return getattr(self._object, attribute)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._object, method)(*arguments)

    def live(self) -> None:
        """Never returns, so its failure announces the actor's death."""
        threading.Event().wait()


def start_host(name: str, class_path: str, node_id: str, home: str | None, memory_bytes: int = 0, gpus: int = 0) -> Any:
    """Hosts reserve memory and GPUs, but no CPUs: those on one node share its cores, and sleep while they wait."""
    options: dict[str, Any] = {
        "num_cpus": 0,
        "num_gpus": gpus,
        "memory": memory_bytes,
        "max_concurrency": 4,
        "label_selector": {"ray.io/node-id": node_id},
    }
    return ray.remote(Host).options(**options).remote(name, class_path, home)
