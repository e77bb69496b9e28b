"""The files of a cache. Each has packed weights, then zeros, and a CRC-32 in the last four bytes of its last sector.

A checksum costs the cores more than repacking does. So a process checks a file the first time that it reads it, and
then trusts it for as long as its stamp stays the same, as it trusts a shard.
"""

import contextlib
import errno
import fcntl
import os
import time
import zlib
from collections.abc import Iterator

from torch import Tensor

from moesaic.workers.experts.disk_cache.folder import CacheFolder
from moesaic.workers.models.checkpoint.digests import Stamp
from moesaic.workers.models.checkpoint.read_bytes import SECTOR_BYTES

VERSION = 1
_CHECKSUM_BYTES = 4
_BACKDATING_S = 10  # more than a tick of any file system's clock


def file_bytes(size_bytes: int) -> int:
    return -(-(size_bytes + _CHECKSUM_BYTES) // SECTOR_BYTES) * SECTOR_BYTES


def _read_exactly(descriptor: int, target: memoryview, offset: int) -> None:
    count = 0
    while count < len(target):
        if not (more := os.preadv(descriptor, [target[count:]], offset + count)):
            raise OSError(errno.EIO, "it is cut short")
        count += more


def _read_weights(descriptor: int, blob: Tensor, buffer: memoryview) -> None:
    """The disk writes whole sectors straight into a slot that starts on one. All else passes through `buffer`."""
    slot = blob.numpy().data
    straight = 0 if blob.data_ptr() % SECTOR_BYTES else len(slot) - len(slot) % SECTOR_BYTES
    _read_exactly(descriptor, slot[:straight], 0)
    step = len(buffer) - len(buffer) % SECTOR_BYTES
    for start in range(straight, len(slot), step):
        size = min(step, len(slot) - start)
        _read_exactly(descriptor, buffer[: size + -size % SECTOR_BYTES], start)
        blob.numpy()[start : start + size] = buffer[:size]  # numpy copies without the GIL


class PackedFiles:
    """Reads and writes that bypass the page cache. Any thread may call them. A buffer must start on a page."""

    def __init__(self, folder: CacheFolder) -> None:
        self.folder = folder
        self.trusted: dict[str, Stamp] = {}  # by name, the stamp at which a file was written or checked

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.folder.descriptor)

    def read(self, name: str, blob: Tensor, buffer: memoryview) -> None:
        """Read a file's weights into `blob`. If they cannot be verified, it raises `OSError`, and `blob` is garbage."""
        trusted = self.trusted.pop(name, None)
        descriptor = self._open(name, os.O_RDONLY)
        try:
            before = trusted or Stamp.of(descriptor)
            _read_weights(descriptor, blob, buffer)
            after = Stamp.of(descriptor)
            if after != trusted:
                self._check(name, descriptor, blob, buffer)
            if after == before:  # or it may have changed after its bytes were read, and the next read checks it too
                self.trusted[name] = after
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def drafting(self, name: str) -> Iterator[int | None]:
        """Lock a file's draft for `write`. Gives None if another worker is writing the file, or has just done so."""
        draft = self._open(f"{name}.draft", os.O_WRONLY | os.O_CREAT)
        try:
            fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            try:
                yield None if self.has(name) else draft
            finally:
                self.remove(f"{name}.draft")
        finally:
            os.close(draft)

    def write(self, name: str, draft: int, buffer: memoryview, size_bytes: int) -> None:
        """Write the weights that `buffer` begins with. A crash can only leave a file that fails its check."""
        content = buffer[: file_bytes(size_bytes)]
        checksum = self._checksum(name, content[:size_bytes])
        content[size_bytes:] = checksum.rjust(len(content) - size_bytes, b"\0")
        count = 0
        while count < len(content):
            count += os.pwrite(draft, content[count:], count)
        os.ftruncate(draft, len(content))
        os.utime(draft, (time.time() - _BACKDATING_S,) * 2)  # so that any later write, however soon, changes its stamp
        os.replace(f"{name}.draft", name, src_dir_fd=self.folder.descriptor, dst_dir_fd=self.folder.descriptor)
        self.trusted[name] = Stamp.of(draft)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self.folder.descriptor)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_DIRECT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self.folder.descriptor)

    def _check(self, name: str, descriptor: int, blob: Tensor, buffer: memoryview) -> None:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise OSError(errno.EPERM, "it belongs to another user")
        _read_exactly(descriptor, buffer[:SECTOR_BYTES], file_bytes(len(blob)) - SECTOR_BYTES)
        if buffer[SECTOR_BYTES - _CHECKSUM_BYTES : SECTOR_BYTES] != self._checksum(name, blob.numpy().data):
            raise OSError(errno.EIO, "its checksum is wrong")

    def _checksum(self, name: str, weights: memoryview) -> bytes:
        """A file's checksum. It covers the folder's name and the file's, so that no file passes for another."""
        seed = zlib.crc32(f"{self.folder.path.name}/{name}".encode())
        return zlib.crc32(weights, seed).to_bytes(_CHECKSUM_BYTES, "little")
