"""Starting a private Ray that stays on this machine, or joining an existing one."""

import contextlib
import importlib.metadata
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import psutil

from moesaic.cluster.machine.limits import usable_cores
from moesaic.cluster.machine.temp_space import check_space, temp_folder
from moesaic.cluster.runtime.ray_cleanup import clean_up_afterwards
from moesaic.protos.errors import ConfigError, UnavailableError

_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray accepts; nothing large goes through it
_MAX_TEMP_PREFIX = 20  # Ray's sockets lie deep in its folder, and a socket's path is short
# What a private Ray would do while the cluster is idle, to no purpose. The user's own environment wins.
_QUIET_RAY = {
    "RAY_num_workers_soft_limit": "0",  # keep no spare process for tasks
    "RAY_task_events_report_interval_ms": "0",  # for the dashboard, which is off
    "RAY_object_manager_timer_freq_ms": "2000",  # for objects on other nodes
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}

Check: TypeAlias = Callable[[], None]  # raises if Ray has lost a process on this node that it cannot do without


def torch_has_cuda() -> bool:
    """Tell without importing torch, which takes seconds."""
    return not importlib.metadata.version("torch").endswith("+cpu")


def _init(stack: contextlib.ExitStack, **options: Any) -> None:
    """Import Ray and connect to it, until the stack is closed."""
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call that comes after the shutdown would start another Ray
    os.environ["RAY_DEDUP_LOGS"] = "0"  # Ray would drop lines that differ only in their ids
    import ray

    stack.callback(ray.shutdown)
    with contextlib.chdir(sys.prefix):  # actors get this folder on their path, where a checkout would hide the package
        ray.init(logging_level=logging.ERROR, **options)


def isolate(home: Path) -> dict[str, str]:
    """Return the environment in which a new Ray contacts nothing. `home` is an empty folder to use as HOME."""
    # Ray asks three clouds' metadata services where it runs, usage reports or not, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Left to itself, it also listens on every interface, finds its address by a route to a public resolver and reports
    # usage. It reads the first of these when it is imported.
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",
        "HOME": str(home),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # the default is 15
    }


@contextlib.contextmanager
def embedded_ray() -> Iterator[Check]:
    """Start a one-node Ray that ends with this process. Call it before anything imports Ray."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before it could be confined to loopback")
    parent = temp_folder() if len(temp_folder()) <= _MAX_TEMP_PREFIX else "/tmp"
    check_space(parent)
    folder = Path(tempfile.mkdtemp(prefix="moesaic-", dir=parent))
    home = str(Path.home())
    with clean_up_afterwards(folder) as note_processes, contextlib.ExitStack() as stack:
        os.environ.pop("RAY_REDIS_ADDRESS", None)  # which would make this Ray a second head of another cluster
        os.environ.update(_QUIET_RAY | dict(os.environ) | isolate(folder))
        try:
            _init(
                stack,
                address="local",
                num_cpus=usable_cores(),
                num_gpus=None if torch_has_cuda() else 0,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=str(folder / "ray"),  # which Ray opens to all users, so the folder around it keeps them out
            )
        except Exception as error:
            check_space(parent)
            raise UnavailableError(f"the private Ray did not start: {_one_line(error)}") from None
        finally:
            os.environ["HOME"] = home
            note_processes()
        with _naming_rays_failure(_check_private_ray):
            yield _check_private_ray


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[Check]:
    """Connect to a running Ray, from one of its nodes. Leaving it ends our actors, and nothing else."""
    if address == "local" or "://" in address:
        raise ConfigError(f"--ray-address takes 'auto' or a running cluster's HOST:PORT, not '{address}'")
    with contextlib.ExitStack() as stack:
        try:
            _init(stack, address=address)
        except Exception as error:
            raise ConfigError(f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from None
        with _naming_rays_failure(check := _watch_local_raylet()):
            yield check


def can_head_return() -> bool:
    """Whether Ray's head keeps its state in a store such as Redis. It notes that even with usage reports off."""
    from ray.experimental import internal_kv

    storage = internal_kv._internal_kv_get("extra_usage_tag_gcs_storage", namespace="usage_stats")
    return storage not in (None, b"memory")


def _watch_local_raylet() -> Check:
    """Ray takes 15 s to notice a dead raylet. One in another container cannot be seen, and is left to Ray."""
    import ray

    option = f"--node_id={ray.get_runtime_context().get_node_id()}"
    raylets = [process for process in psutil.process_iter(["cmdline"]) if option in (process.info["cmdline"] or ())]

    def check() -> None:
        if not all(map(_is_alive, raylets)):
            raise UnavailableError("Ray's raylet process on this node has ended, and `serve` cannot run without it")

    return check


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _check_private_ray() -> None:
    from ray._private import worker

    node: Any = worker._global_node
    for name in ("gcs_server", "raylet"):
        for code in [process.returncode for kind, process in node.dead_processes() if kind == name]:
            check_space(node.get_temp_dir_path())
            end = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise UnavailableError(f"Ray's {name} process {end}, and the cluster cannot run without it")


@contextlib.contextmanager
def _naming_rays_failure(check: Check) -> Iterator[None]:
    """Name the cause when Ray itself fails, since the error of the first call to notice does not."""
    from ray.exceptions import RayError, RayTaskError

    try:
        yield
    except RayTaskError:  # of our own code
        raise
    except Exception as error:
        check()
        if isinstance(error, RayError):
            raise ray_failure(error) from None
        raise


def ray_failure(error: Exception) -> UnavailableError:
    return UnavailableError(f"Ray's head, or its raylet on this node, has failed: {_one_line(error)}")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
