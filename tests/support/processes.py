"""Running the command, and finding what it leaves behind."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.clusters import wait_for


def moesaic(*arguments, stdin="", env=None):
    command = [sys.executable, "-m", "moesaic.cluster", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, errors="surrogateescape", timeout=200, env=env)


def _session(leader_pid):
    """All live processes of a session, orphans included."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader_pid and is_alive(process):
                found.append(process)
    return found


def assert_nothing_left_after(serving, end):
    """Call `end`, then check that no process or shared memory of `serving` outlives it for long."""
    descendants = psutil.Process(serving.process.pid).children(recursive=True)
    assert descendants
    mapped = set()
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            mapped |= {region.path for region in process.memory_maps() if region.path.startswith("/dev/shm/")}
    end()
    serving.process.wait(60)
    wait_for(lambda: not any(map(is_alive, descendants)) and not _session(serving.process.pid))
    assert not [path for path in mapped if Path(path).exists()]


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
