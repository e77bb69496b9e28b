"""Downloading from the Hugging Face hub without hanging, and without leaving partial files.

The hub's client library can wait forever, and its threads cannot be stopped. So it runs in a child process, which is
killed if it makes no progress.
"""

import contextlib
import fcntl
import json
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.silence import SilenceTimer, note_progress
from moesaic.workers.models.checkpoint.digests import trust_download
from moesaic.workers.models.checkpoint.index import RemoteShard

_POLL_S = 0.2
_START_TIMEOUT_S = 60  # for the process to import the hub's client


class DownloadRequest(NamedTuple):
    """What the child process is asked to download."""

    name: str
    revision: str | None
    patterns: list[str]  # glob patterns of the files to download
    headers_of: Sequence[str] = ()  # shards of which only the headers are wanted


class Downloaded(NamedTuple):
    """The result of a download: the revision's folder in the cache, and any shards' headers that were asked for."""

    snapshot: Path
    shards: dict[str, RemoteShard]


def download(request: DownloadRequest, stall_timeout_s: float) -> Downloaded:
    """A download may take any time, but it fails once no byte has arrived for `stall_timeout_s`."""
    remove_leftovers(request.name)
    earlier_blobs = _blob_sizes(request.name).keys()
    command = [sys.executable, "-P", "-m", "moesaic.cluster.download.hub_client"]
    # The child gets its own session, so that Ctrl-C reaches only this process, which then cleans up.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as process:
        try:
            print(json.dumps(request._asdict()), file=process.stdin, flush=True)
            result = _wait_for_result(request.name, process.stdout or (), stall_timeout_s)
        finally:
            process.kill()
            process.wait()
            remove_leftovers(request.name)
    if "failure" in result:
        raise CheckpointError(
            f"'{request.name}' is not a folder, and downloading it from Hugging Face failed: {result['failure']}"
        )
    for blob in _blob_sizes(request.name).keys() - earlier_blobs:
        trust_download(_cache_of(request.name) / "blobs" / blob)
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


def _wait_for_result(name: str, output: Iterable[str], stall_timeout_s: float) -> dict[str, Any]:
    """Return the child's last message, or a failure if the child stalls or ends without one."""
    lines = queue.SimpleQueue[str]()

    def read() -> None:
        with contextlib.suppress(ValueError):  # the pipe was closed
            for line in output:
                lines.put(line)
        lines.put(json.dumps({"failure": "the download process ended early"}))

    threading.Thread(target=read, name="download", daemon=True).start()
    silence = SilenceTimer(_START_TIMEOUT_S, _POLL_S)
    limit = f"{_START_TIMEOUT_S} s"
    sizes = _blob_sizes(name)
    trouble = ""
    while not silence.has_expired:
        note_progress()  # this wait has its own limit, whose error names the cause better than the controller could
        try:
            message: dict[str, Any] = json.loads(lines.get(timeout=silence.tick_s))
        except queue.Empty:
            message = {}
            silence.tick()
        if "failure" in message or "snapshot" in message:
            return message
        trouble = message.get("trouble", trouble)
        grown = {blob: size for blob, size in _blob_sizes(name).items() if size > sizes.get(blob, 0)}
        if grown or "progress" in message:
            sizes |= grown
            silence.hear()
            silence.limit_s = stall_timeout_s
            limit = f"{stall_timeout_s:g} s (stall_timeout_s)"
    cause = f"; the last error was that {trouble}" if trouble else ""
    return {"failure": f"it made no progress for {limit}{cause}"}


def _blob_sizes(name: str) -> dict[str, int]:
    """The size of each of the model's files, even one that another worker is downloading, as this may wait for it."""
    sizes = {}
    for path in (_cache_of(name) / "blobs").glob("*"):
        with contextlib.suppress(OSError):
            sizes[path.name] = path.stat().st_size
    return sizes
