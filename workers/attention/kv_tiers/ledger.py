"""Keeping a folder that several workers write to under one budget, by removing the files that were used longest ago."""

import contextlib
import errno
import fcntl
import heapq
import os
from collections.abc import Iterator

_LEDGER = "ledger"  # its text is the size of all other files, or more than that
_DIGITS = 20
_MIN_FREE = 0.05  # of the file system
_LISTED_SHARE = 10  # a scan notes the oldest of so many files, so that it is rarely needed
_MOST_LISTED = 1 << 15  # sorting more would hold the interpreter's lock for too long


@contextlib.contextmanager
def locked(folder: int) -> Iterator[int]:
    """Open the ledger. A file may be added, enlarged or renamed only while this lasts."""
    ledger = os.open(_LEDGER, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)
    try:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        yield ledger
    finally:
        os.close(ledger)


class Ledger:
    """One writer's view of the folder's size. A count that is lost or too high is mended by the next scan."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0  # as of its last write
        self._oldest: list[tuple[int, str]] | None = None  # times and names, the oldest last; None before any scan

    def make_room(self, folder: int, ledger: int, size_bytes: int) -> None:
        """Count a new file. Raises `OSError` if it cannot fit."""
        if size_bytes > self.budget_bytes:
            raise OSError(errno.EFBIG, f"one item has {size_bytes:,} bytes, which is more than the budget")
        text = os.pread(ledger, _DIGITS, 0)
        if self._oldest is not None and len(text) == _DIGITS and text.isdigit():
            self.used_bytes = int(text)
        else:
            self._scan(folder)
        while not self._fits(folder, size_bytes):
            if not self._oldest:
                self._scan(folder)
                if not self._oldest and not self._fits(folder, size_bytes):
                    raise OSError(errno.ENOSPC, f"less than {_MIN_FREE:.0%} of its file system would stay free")
            else:
                self._remove(folder, *self._oldest.pop())
        self.used_bytes += size_bytes
        os.pwrite(ledger, b"%0*d" % (_DIGITS, self.used_bytes), 0)

    def _fits(self, folder: int, size_bytes: int) -> bool:
        disk = os.fstatvfs(folder)
        has_space = disk.f_bavail * disk.f_frsize - size_bytes >= _MIN_FREE * disk.f_blocks * disk.f_frsize
        return has_space and self.used_bytes + size_bytes <= self.budget_bytes

    def _scan(self, folder: int) -> None:
        files = []
        self.used_bytes = 0
        with os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if entry.name != _LEDGER and entry.is_file(follow_symlinks=False):
                        files.append((entry.stat().st_mtime_ns, entry.name))
                        self.used_bytes += entry.stat().st_size
        self._oldest = heapq.nsmallest(min(len(files) // _LISTED_SHARE + 1, _MOST_LISTED), files)[::-1]

    def _remove(self, folder: int, used_at_ns: int, name: str) -> None:
        """Remove a file, unless it has been used since the scan."""
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(name, dir_fd=folder)
            if found.st_mtime_ns == used_at_ns:
                os.unlink(name, dir_fd=folder)
                self.used_bytes = max(self.used_bytes - found.st_size, 0)
