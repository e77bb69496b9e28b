"""Downloads from the hub that never hang, and leave no partial files.

The hub's client has waits without a limit, and its threads cannot be stopped. So it runs in a process of its own.
"""

import contextlib
import fcntl
import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.progress import note_progress
from moesaic.workers.models.checkpoint.digests import trust_download
from moesaic.workers.models.checkpoint.index import RemoteShard

_POLL_S = 0.2
_START_TIMEOUT_S = 60  # for the process to import the hub's client


@dataclass(frozen=True)
class Order:
    name: str
    revision: str | None
    patterns: list[str]  # of the files to download
    headers_of: list[str] = field(default_factory=list)  # shards to describe without downloading them


class Downloaded(NamedTuple):
    snapshot: Path
    shards: dict[str, RemoteShard]


def download(order: Order, stall_timeout_s: float) -> Downloaded:
    """It may take any time, but fails once no byte has arrived for `stall_timeout_s`."""
    remove_leftovers(order.name)
    earlier_blobs = _blob_sizes(order.name).keys()
    command = [sys.executable, "-P", "-m", "moesaic.cluster.download.hub_client"]
    # In a session of its own, so that Ctrl-C reaches only the parent, which cleans up.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as process:
        try:
            print(json.dumps(asdict(order)), file=process.stdin, flush=True)
            result = _follow(order.name, process.stdout or (), stall_timeout_s)
        finally:
            process.kill()
            process.wait()
            remove_leftovers(order.name)
    if "failure" in result:
        raise CheckpointError(
            f"'{order.name}' is not a folder, and downloading it from Hugging Face failed: {result['failure']}"
        )
    for blob in _blob_sizes(order.name).keys() - earlier_blobs:
        trust_download(_cache_of(order.name) / "blobs" / blob)
    return Downloaded(Path(result["snapshot"]), {name: RemoteShard(*own) for name, own in result["shards"].items()})


def _cache_of(name: str) -> Path:
    """The model's folder in the hub's cache."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"


def remove_leftovers(name: str) -> None:
    """Remove what killed downloads of the model have left. A running download holds its file's lock."""
    cache = _cache_of(name)
    for path in (cache / "blobs").glob("*.incomplete"):
        lock_path = cache.parent / ".locks" / cache.name / f"{path.name.partition('.')[0]}.lock"
        with contextlib.suppress(OSError):
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            with lock_path.open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _follow(name: str, output: Iterable[str], stall_timeout_s: float) -> dict[str, Any]:
    """The process's last message, or a failure in its place."""
    lines = queue.SimpleQueue[str]()

    def read() -> None:
        with contextlib.suppress(ValueError):  # the pipe was closed
            for line in output:
                lines.put(line)
        lines.put(json.dumps({"failure": "the process that downloads it ended"}))

    threading.Thread(target=read, name="download", daemon=True).start()
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    limit = f"{_START_TIMEOUT_S} s"
    sizes = _blob_sizes(name)
    trouble = ""
    while time.monotonic() < deadline_s:
        note_progress()  # this wait has its own limit, which names the cause better than the controller could
        message = {}
        with contextlib.suppress(queue.Empty):
            message = json.loads(lines.get(timeout=_POLL_S))
        if "failure" in message or "snapshot" in message:
            return message
        trouble = message.get("trouble", trouble)
        grown = {blob: size for blob, size in _blob_sizes(name).items() if size > sizes.get(blob, 0)}
        if grown or "progress" in message:
            sizes |= grown
            deadline_s = time.monotonic() + stall_timeout_s
            limit = f"{stall_timeout_s:g} s (stall_timeout_s)"
    cause = f"; the last error was that {trouble}" if trouble else ""
    return {"failure": f"it made no progress for {limit}{cause}"}


def _blob_sizes(name: str) -> dict[str, int]:
    """The bytes on disk of each file, whole or partial. Another worker's download counts, since this one may be
    waiting for it.
    """
    sizes = {}
    for path in (_cache_of(name) / "blobs").glob("*"):
        with contextlib.suppress(OSError):
            sizes[path.name] = path.stat().st_size
    return sizes
