"""The SHA-256 of a large file, which a node computes at most once for each state of that file.

A record of each digest is kept in the user's cache. Any record may be deleted, and the file is then hashed again.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.silence import note_progress

logger = logging.getLogger(__name__)

VERSION = 1
_SHA256 = re.compile("[0-9a-f]{64}")
_PIECE_BYTES = 1 << 20
_SLOWEST_BYTES_PER_S = 50e6  # a process that takes longer than this to hash a file may be frozen
_ATTEMPTS = 3
_SECOND_NS = 10**9


class Stamp(NamedTuple):
    """A file's inode, size and times. While they stay the same, so do the file's bytes.

    The reverse does not hold. `changed_ns` is the one field that an editor cannot put back, and a `chmod`, a `chown`
    or a new hard link moves it too. So a new stamp is a reason to hash the file again, and never a reason to refuse it.
    """

    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, descriptor: int) -> Self:
        status = os.fstat(descriptor)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moesaic"


def digest_file(path: Path, abandoned: threading.Event | None = None) -> tuple[Stamp, str]:
    """The file's SHA-256, and the stamp for which it holds. Setting `abandoned` ends the work with an error."""
    for _ in range(_ATTEMPTS):
        with path.open("rb", buffering=0) as file:
            if digest := _digest(path, file, stamp := Stamp.of(file.fileno()), abandoned):
                return stamp, digest
    raise CheckpointError(f"shard {path} keeps changing while it is read")


def trust_download(blob: Path) -> None:
    """Record the digest of a file that the hub's client has just written and named by its SHA-256, without hashing.

    The name of any other file proves nothing, since it survives an edit.
    """
    if _SHA256.fullmatch(blob.name):
        with blob.open("rb") as file:
            _remember(blob, Stamp.of(file.fileno()), blob.name)


def _digest(path: Path, file: BinaryIO, stamp: Stamp, abandoned: threading.Event | None) -> str | None:
    """The recorded SHA-256, or else a new one. None if the file changed while it was hashed."""
    record = _record_of(path, stamp)
    if digest := _recall(record, stamp):
        return digest
    with _taking_turns(record, stamp.size_bytes / _SLOWEST_BYTES_PER_S + 1):
        if digest := _recall(record, stamp):
            return digest
        _await_next_tick(stamp)
        hasher = hashlib.sha256()
        while piece := file.read(_PIECE_BYTES):
            if abandoned and abandoned.is_set():
                raise CheckpointError(f"hashing {path} was abandoned")
            hasher.update(piece)
            note_progress()
        if Stamp.of(file.fileno()) != stamp:
            return None
        _remember(path, stamp, hasher.hexdigest())
        return hasher.hexdigest()


def _record_of(path: Path, stamp: Stamp) -> Path:
    key = hashlib.sha256(b"%d:%s" % (stamp.inode, bytes(path.resolve()))).hexdigest()[:32]
    return cache_folder() / "digests" / f"{key}.v{VERSION}.digest"


def _remember(path: Path, stamp: Stamp, digest: str) -> None:
    record = _record_of(path, stamp)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"version": VERSION, "stamp": stamp, "sha256": digest}))
    except OSError as error:
        logger.warning("%s will be hashed at every start: cannot write %s (%s)", path, record, error.strerror)


def _recall(record: Path, stamp: Stamp) -> str | None:
    """A record that is damaged or half written counts as absent."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads(record.read_bytes())
        if content["stamp"] == list(stamp) and _SHA256.fullmatch(content["sha256"]):
            return str(content["sha256"])
    return None


def _await_next_tick(stamp: Stamp) -> None:
    """Two writes within one tick of the file system's clock leave the same stamp, so hash only after that tick."""
    tick_ns = 20_000_000 if stamp.changed_ns % _SECOND_NS else 2 * _SECOND_NS
    time.sleep(min(max(stamp.changed_ns + tick_ns - time.time_ns(), 0), tick_ns) / _SECOND_NS)


@contextlib.contextmanager
def _taking_turns(record: Path, timeout_s: float) -> Iterator[None]:
    """Let one of a node's workers hash a file for all. The lock only saves work, so go on if it cannot be had."""
    deadline_s = time.monotonic() + timeout_s
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(record.open("a"))
            while time.monotonic() < deadline_s:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                note_progress()
                time.sleep(0.02)
        yield
