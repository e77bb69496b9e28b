"""What an idle cluster holds, to compare before and after a run."""

from collections import Counter
from pathlib import Path

import psutil

from bench.chaos.target import Target

_SLACK = {"threads": 4, "descriptors": 2}  # gRPC's and Ray's pools grow and shrink by themselves


def holdings(target: Target) -> Counter[str]:
    """For a role, the most that any of its processes has."""
    status = target.status()
    family = [process for process in target.daemon.children(recursive=True) if process.name() != "ray::IDLE"]
    held = Counter({"processes": len(family), "files in /dev/shm": len(list(Path("/dev/shm").iterdir()))})
    held["KV blocks, in millionths"] = round(status.kv_cache_usage * 1e6)
    roles = [("serve", target.daemon.pid), ("controller", status.controller.pid)]
    roles += [("router", router.pid) for router in status.routers]
    roles += [(worker.role, worker.pid) for worker in status.workers]
    for role, pid in roles:
        process, segments = psutil.Process(pid), Path(f"/proc/{pid}/maps").read_text().count("moesaic-link")
        counts = {"threads": process.num_threads(), "descriptors": process.num_fds(), "segments": segments}
        held |= Counter({f"{role} {name}": count for name, count in counts.items()})
    return held


def leaks(before: Counter[str], after: Counter[str]) -> list[str]:
    return [name for name in after if after[name] > before[name] + _SLACK.get(name.split()[-1], 0)]
