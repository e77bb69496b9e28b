"""The cores and memory that this process may use. Ray's own figures overlook CPU affinity and nested cgroups."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# By cgroup version: the files that hold the quota and then its period.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
_RAY_KILLS_AT = 0.95  # Ray kills workers once this share of a node's memory is in use
# By cgroup version: the file with the limit, and the lines of memory.stat for memory that the kernel cannot free.
_CGROUPS = {1: ("memory.limit_in_bytes", ("total_rss", "total_shmem")), 2: ("memory.max", ("anon", "shmem"))}


def usable_cores(root: Path = Path("/")) -> int:
    """Return at least 1. A CPU quota is rounded down, since threads that exceed it are paused in mid-step."""
    cores = len(os.sched_getaffinity(0))
    for version, folder in _cgroup_folders("cpu", root):
        with contextlib.suppress(OSError, ValueError):  # the cgroup is not mounted here, or its quota is "max"
            text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version])
            quota_us, period_us = map(int, text.split())
            if quota_us > 0:
                cores = min(cores, quota_us // period_us)
    return max(cores, 1)


def usable_bytes(root: Path = Path("/")) -> int:
    host = psutil.virtual_memory()
    limits = [(host.total, host.total - host.available)]  # each with the bytes that are in use under it
    for version, folder in _cgroup_folders("memory", root):
        limit_file, counted = _CGROUPS[version]
        with contextlib.suppress(OSError, ValueError):  # the cgroup is not mounted here, or its limit is "max"
            statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used_bytes = sum(int(statistics.get(name, 0)) for name in counted)
            limits.append((int((folder / limit_file).read_text()), used_bytes))
    return max(min(int(_RAY_KILLS_AT * limit - used) for limit, used in limits), 0)


def _cgroup_folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's cgroup and of each above it. In a container, some do not exist."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield 2, root / "sys/fs/cgroup" / group
            elif controller in controllers.split(","):
                yield 1, root / "sys/fs/cgroup" / controller / group
