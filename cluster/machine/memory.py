"""How much memory workers may take on this node. Ray's own figure overlooks nested cgroups."""

import contextlib
from pathlib import Path

import psutil

from moesaic.cluster.machine.cgroups import cgroup_folders

_RAY_KILLS_AT = 0.95  # Ray kills workers once this share of a node's memory is in use
# By cgroup version: the file with the limit, and the lines of memory.stat for memory that the kernel cannot free.
_CGROUPS = {1: ("memory.limit_in_bytes", ("total_rss", "total_shmem")), 2: ("memory.max", ("anon", "shmem"))}


def usable_bytes(root: Path = Path("/")) -> int:
    host = psutil.virtual_memory()
    limits = [(host.total, host.total - host.available)]  # each with the bytes that are in use under it
    for version, folder in cgroup_folders("memory", root):
        limit_file, counted = _CGROUPS[version]
        with contextlib.suppress(OSError, ValueError):  # the cgroup is not mounted here, or its limit is "max"
            statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used_bytes = sum(int(statistics.get(name, 0)) for name in counted)
            limits.append((int((folder / limit_file).read_text()), used_bytes))
    return max(min(int(_RAY_KILLS_AT * limit - used) for limit, used in limits), 0)
