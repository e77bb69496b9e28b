"""Starting a private Ray that stays on this machine, or joining an existing one."""

import contextlib
import importlib.metadata
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moesaic.cluster.cores import usable_cores
from moesaic.cluster.janitor import janitor
from moesaic.protos.errors import ConfigError

# Left to itself, Ray listens on every interface, finds its address by a route to a public resolver and reports
# usage. It reads the first of these when it is imported.
_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
}
_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray accepts; nothing large goes through it
_MAX_TEMP_PREFIX = 20  # Ray's sockets lie deep in its folder, and a socket's path is short


def torch_has_cuda() -> bool:
    """Without importing it, which takes seconds."""
    return not importlib.metadata.version("torch").endswith("+cpu")


def _keep_every_log_line() -> None:
    os.environ["RAY_DEDUP_LOGS"] = "0"  # Ray would drop lines that differ only in their ids


def _init(**options: Any) -> None:
    """Ray puts the current folder on its actors' path, where a checkout named `moesaic` would hide the package."""
    import ray

    with contextlib.chdir(sys.prefix):
        ray.init(logging_level=logging.ERROR, **options)


def isolate(home: Path) -> dict[str, str]:
    """The environment in which a new Ray contacts nothing. `home` is an empty folder that stands in for HOME."""
    # Ray asks three clouds' metadata services where it runs, usage reports or not, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return _LOOPBACK_ONLY | {
        "HOME": str(home),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # the default is 15
    }


@contextlib.contextmanager
def embedded_ray() -> Iterator[None]:
    """A one-node Ray that lives and dies with this process. Call it before anything imports Ray."""
    _keep_every_log_line()
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before it could be confined to loopback")
    parent = tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp(prefix="moesaic-", dir=parent if len(parent) <= _MAX_TEMP_PREFIX else "/tmp"))
    home = str(Path.home())
    with janitor(folder) as note_processes, contextlib.ExitStack() as stack:
        os.environ.update(isolate(folder))
        import ray

        stack.callback(ray.shutdown)
        try:
            _init(
                address="local",
                num_cpus=usable_cores(),
                num_gpus=None if torch_has_cuda() else 0,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=str(folder / "ray"),  # which Ray opens to all users, so the folder around it keeps them out
            )
        finally:
            os.environ["HOME"] = home
            note_processes()
        yield


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """A connection to a running Ray, from one of its nodes. Leaving ends our actors, and nothing else."""
    if address == "local" or "://" in address:
        raise ConfigError(f"--ray-address takes 'auto' or a running cluster's HOST:PORT, not '{address}'")
    _keep_every_log_line()
    import ray

    try:
        _init(address=address)
    except Exception as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from None
    try:
        yield
    finally:
        ray.shutdown()
