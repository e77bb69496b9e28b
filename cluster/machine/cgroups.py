"""Finding the cgroups whose limits apply to this process."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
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
