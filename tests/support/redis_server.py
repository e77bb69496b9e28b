"""A real Redis that a test owns, and that keeps all that was ever written to it."""

import contextlib
import shutil
import socket
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.clusters import wait_for

needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="it needs redis-server")

PASSWORD = "for-tests"


def free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as server:
        return server.getsockname()[1]


def is_listening(host, port):
    with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


@contextlib.contextmanager
def redis_server(folder, host="127.0.0.1"):
    """Yields its `address`, and `history()`, which returns the bytes of every write so far."""
    folder.mkdir()
    port = free_port(host)
    options = {"bind": host, "port": port, "requirepass": PASSWORD, "dir": folder, "logfile": "log", "save": ""}
    options |= {"appendonly": "yes", "appendfsync": "no", "auto-aof-rewrite-percentage": 0}
    arguments = [own for name, value in options.items() for own in (f"--{name}", str(value))]
    with subprocess.Popen(["redis-server", *arguments]) as process:
        try:
            wait_for(lambda: is_listening(host, port))
            yield SimpleNamespace(
                address=f"{host}:{port}", history=lambda: b"".join(path.read_bytes() for path in folder.rglob("*.aof"))
            )
        finally:
            process.kill()
