"""A small process that clears up after a private Ray, however `serve` ends.

After a SIGKILL, Ray's agents would linger for over a minute, and its folder for good.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil


@contextlib.contextmanager
def clean_up_afterwards(folder: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that notes this process's descendants. At the end they are killed, and `folder` is removed."""
    command = [sys.executable, "-m", __name__, str(os.getpid()), str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as process:
        yield lambda: print(file=process.stdin, flush=True)


def _main(owner_pid: int, folder: str) -> None:
    noted = set()
    for _ in sys.stdin:  # which the kernel closes when the owner dies
        with contextlib.suppress(psutil.Error):
            if os.getppid() == owner_pid:
                noted |= set(psutil.Process(owner_pid).children(recursive=True))
    for process in noted - {psutil.Process()}:
        with contextlib.suppress(psutil.Error):  # psutil refuses an id that has been reused
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2])
