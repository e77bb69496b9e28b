"""A cluster started with `serve --detach`."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.support.processes import is_alive, moesaic


@contextlib.contextmanager
def detached(folder, settings, *arguments, env=None):
    """Yields its gRPC `address`, the path of its `log`, and the `serve` process as `daemon`."""
    result = moesaic("serve", folder, "--detach", *arguments, *(f"--set={setting}" for setting in settings), env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    address, log, pid = re.search(r"gRPC on (\S+),.*Log: +(\S+) \(process (\d+)", result.stdout, re.DOTALL).groups()
    daemon = psutil.Process(int(pid))
    try:
        yield SimpleNamespace(address=address, log=Path(log), daemon=daemon)
    finally:
        if is_alive(daemon):
            daemon.kill()
        Path(log).unlink()
