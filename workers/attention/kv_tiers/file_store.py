"""A folder with a file for each item. It is a tier on disk, or in DRAM if the folder is in shared memory.

A file's name is a hash of the item's key and of all that decides the item's bits. It has the item, then zeros up to a
whole sector, and in its last eight bytes an XXH3 hash of the name and the item. Its time says when it was last used.
"""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

from moesaic.workers.attention.cache.items import Item
from moesaic.workers.attention.kv_tiers.ledger import Ledger, locked
from moesaic.workers.experts.disk_cache.folder import open_own
from moesaic.workers.models.checkpoint.read_bytes import SECTOR_BYTES

FOLDER = "blocks.v1"
_CHECKSUM_BYTES = 8


class FileStore:
    """A `Holder` that one thread also writes to. Each call opens the folder, so it may be deleted at any time."""

    def __init__(self, parent: Path, budget_bytes: int, namespace: bytes, item_bytes: Sequence[int]) -> None:
        self.path = parent / FOLDER
        self.ledger = Ledger(budget_bytes)
        self.damaged = 0  # files that failed their check
        self._namespace = namespace
        self._item_bytes = item_bytes

    def create(self) -> None:
        """Raises `OSError` unless the folder is now there, and only this user can enter it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._folder() as folder:
            os.fchmod(folder, 0o700)

    def has(self, item: Item) -> bool:
        return os.access(f"{self.path}/{self._name(item)}", os.F_OK)

    def touch(self, item: Item) -> bool:
        """Note a use of the item. Returns whether it is here."""
        try:
            os.utime(f"{self.path}/{self._name(item)}", ns=(time.time_ns(),) * 2, follow_symlinks=False)
        except OSError:
            return False
        return True

    def read(self, item: Item, buffer: memoryview) -> bool:
        name = self._name(item)
        content = buffer[: self._file_bytes(item)]
        with contextlib.suppress(OSError), self._folder() as folder, _opened(folder, name, os.O_RDONLY) as file:
            with contextlib.suppress(OSError):
                if os.preadv(file, [content], 0) == len(content) and self._is_whole(item, name, content):
                    return True
            self.damaged += 1
            os.unlink(name, dir_fd=folder)
        return False

    def write(self, item: Item, buffer: memoryview) -> None:
        """Write the item that the buffer begins with, or raise `OSError`. A crash leaves at worst a damaged file."""
        name = self._name(item)
        size = self._item_bytes[item.pool]
        content = buffer[: self._file_bytes(item)]
        content[size:] = _checksum(name, content[:size]).rjust(len(content) - size, b"\0")
        if not self.path.exists():
            self.create()
        draft = f"{secrets.token_hex(8)}.draft"
        with self._folder() as folder, contextlib.ExitStack() as stack:
            with locked(folder) as ledger:
                self.ledger.make_room(folder, ledger, len(content))
                file = stack.enter_context(_opened(folder, draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
                stack.callback(_discard, folder, draft)
                os.ftruncate(file, len(content))  # so that a scan counts it in full
            while content:
                content = content[os.write(file, content) :]
            with locked(folder):
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        self.touch(item)

    @contextlib.contextmanager
    def _folder(self) -> Iterator[int]:
        folder = open_own(self.path)
        try:
            yield folder
        finally:
            os.close(folder)

    def _name(self, item: Item) -> str:
        return blake2b(self._namespace + bytes([item.pool]) + item.key, digest_size=20).hexdigest()

    def _file_bytes(self, item: Item) -> int:
        return -(-(self._item_bytes[item.pool] + _CHECKSUM_BYTES) // SECTOR_BYTES) * SECTOR_BYTES

    def _is_whole(self, item: Item, name: str, content: memoryview) -> bool:
        return content[-_CHECKSUM_BYTES:] == _checksum(name, content[: self._item_bytes[item.pool]])


@contextlib.contextmanager
def _opened(folder: int, name: str, flags: int) -> Iterator[int]:
    file = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
    try:
        with contextlib.suppress(OSError):  # shared memory has no page cache to bypass
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        yield file
    finally:
        os.close(file)


def _discard(folder: int, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=folder)


def _checksum(name: str, item: memoryview) -> bytes:
    from xxhash import xxh3_64  # only here, so that `make gpu-check` runs where nothing can be installed

    digest = xxh3_64(name.encode())
    digest.update(item)
    return digest.digest()
