"""How many cores this process may keep busy. Ray's own figure overlooks CPU affinity and nested cgroups."""

import contextlib
import os
from pathlib import Path

from moesaic.cluster.machine.cgroups import cgroup_folders

# By cgroup version: the files that hold the quota and then its period.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def usable_cores(root: Path = Path("/")) -> int:
    """Return at least 1. A CPU quota is rounded down, since threads that exceed it are paused in mid-step."""
    cores = len(os.sched_getaffinity(0))
    for version, folder in cgroup_folders("cpu", root):
        with contextlib.suppress(OSError, ValueError):  # the cgroup is not mounted here, or its quota is "max"
            text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version])
            quota_us, period_us = map(int, text.split())
            if quota_us > 0:
                cores = min(cores, quota_us // period_us)
    return max(cores, 1)
