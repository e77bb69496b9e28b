"""Freeing the DRAM tier some time after a node's last worker has ended, however that ended.

Each worker holds a shared lock on the tier's parent folder. Run as a script, this is the process that waits for them.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

GRACE_S = 300.0  # in which a replacement or a restarted cluster finds the blocks still there


def keep_while_open(parent: int, tier: Path) -> None:
    """`parent` is the open parent folder of `tier`."""
    fcntl.flock(parent, fcntl.LOCK_SH)
    command = [sys.executable, "-I", "-S", __file__, str(tier), str(GRACE_S)]
    nowhere = subprocess.DEVNULL
    subprocess.run(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_once_unused(tier: Path, grace_s: float) -> None:
    sole_janitor = os.open(tier.with_name("janitor"), os.O_RDONLY | os.O_CREAT, 0o600)
    if not _try_lock(sole_janitor):
        return
    parent = os.open(tier.parent, os.O_RDONLY)
    while True:
        fcntl.flock(parent, fcntl.LOCK_EX)
        fcntl.flock(parent, fcntl.LOCK_UN)
        time.sleep(grace_s)
        if _try_lock(parent):
            break
    shutil.rmtree(tier, ignore_errors=True)
    os.close(sole_janitor)  # before a new worker gets its lock, and starts the next janitor


if __name__ == "__main__" and not os.fork():  # so that it is no child of the worker, which Ray would kill with it
    _remove_once_unused(Path(sys.argv[1]), float(sys.argv[2]))
