"""Finding the cgroups whose limits apply to this process."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """Yield the version and the folder of this process's cgroup, and of each cgroup above it.

    A folder need not exist, since a container sees only part of the tree.
    """
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            version = 2
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            version = 1
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield version, mount / group
