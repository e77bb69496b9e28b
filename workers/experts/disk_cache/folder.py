"""The folder of one cache, and the removal of those that nobody uses any more."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
from pathlib import Path

_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.v\d+")  # nothing with another name is ever removed
_MIN_FREE = 0.15  # of the file system. Kubernetes begins to evict pods below this.


def open_own(path: Path) -> int:
    """Open a folder that belongs to this user. Another user could put wrong numbers into it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise OSError(errno.EPERM, "it belongs to another user")
    return descriptor


class CacheFolder:
    """An open folder, which only its owner can enter. Every worker that uses it holds a shared lock on it.

    Its files are reached through `descriptor`, so a folder that takes its place is never read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.descriptor = open_own(path)
        try:
            os.fchmod(self.descriptor, 0o700)
            fcntl.flock(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.utime(self.descriptor)
        except OSError:
            os.close(self.descriptor)
            raise

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.descriptor)  # which tells when it was last in use
        os.close(self.descriptor)

    def make_room(self, size_bytes: int) -> None:
        """Raises if a file of that size would leave too little free, even without the caches that nobody uses."""
        if not self._has_room(size_bytes):
            self.remove_unused(keep=0)
            if not self._has_room(size_bytes):
                raise OSError(errno.ENOSPC, f"less than {_MIN_FREE:.0%} of its disk would stay free")

    def remove_unused(self, keep: int) -> None:
        """Remove the caches beside this one that no worker uses, except for the `keep` that were used last."""
        with contextlib.ExitStack() as locks:
            unused = []
            for path in filter(lambda path: _NAME.fullmatch(path.name), self.path.parent.iterdir()):
                with contextlib.suppress(OSError):
                    descriptor = open_own(path)
                    locks.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    unused.append((os.fstat(descriptor).st_mtime_ns, path, descriptor))
            unused.sort(reverse=True)
            for _, _, descriptor in unused[:keep]:  # a worker may want it while the others are being removed
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            for _, path, _ in unused[keep:]:
                shutil.rmtree(path, ignore_errors=True)

    def _has_room(self, size_bytes: int) -> bool:
        disk = os.fstatvfs(self.descriptor)
        return disk.f_bavail * disk.f_frsize - size_bytes >= _MIN_FREE * disk.f_blocks * disk.f_frsize
