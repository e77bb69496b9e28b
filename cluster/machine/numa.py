"""This machine's NUMA nodes, as far as this process may use them."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

_LEAST_CORES = 4  # with fewer, a NUMA node is not worth a process of its own
_LEAST_SHARE = 0.75  # of the largest NUMA node's cores. Workers get equal work, so the smallest would set the pace.


@dataclass(frozen=True)
class NumaNode:
    """Some memory, and the CPUs that are nearest to it."""

    number: int  # as Linux counts them
    cpus: frozenset[int]  # with hyperthreads
    cores: int  # physical ones, which is how many threads should compute there
    memory_bytes: int


def find_numa_nodes(root: Path = Path("/")) -> tuple[NumaNode, ...]:
    """The NUMA nodes with memory and CPUs for this process, or none if it was started with its own memory policy."""
    try:
        return _read_nodes(root) if _has_default_policy(root) else ()
    except (OSError, ValueError, LookupError):  # a kernel without NUMA, or a sandbox that hides it
        return ()


def worth_binding(nodes: Sequence[NumaNode], usable_cores: int) -> tuple[NumaNode, ...]:
    """The nodes with their parts of a quota of `usable_cores`, or none if the machine is best treated as one node."""
    if len(nodes) < 2:
        return ()
    all_cores = sum(node.cores for node in nodes)
    cores = [node.cores * min(usable_cores, all_cores) // all_cores for node in nodes]
    if min(cores) < max(_LEAST_CORES, _LEAST_SHARE * max(cores)):
        return ()
    return tuple(replace(node, cores=own) for node, own in zip(nodes, cores, strict=True))


def _has_default_policy(root: Path) -> bool:
    """`numactl` sets a policy for the whole process, which the first mapping, the program's own, then shows."""
    with (root / "proc/self/numa_maps").open() as mappings:
        return mappings.readline().split()[1] == "default"


def _read_nodes(root: Path) -> tuple[NumaNode, ...]:
    folder = root / "sys/devices/system/node"
    online = sorted(_parse_list((folder / "online").read_text()))
    allowed = _parse_list(_field(root / "proc/self/status", "Mems_allowed_list") or ",".join(map(str, online)))
    sizes = {number: _memory_bytes(folder / f"node{number}") for number in online}
    with_memory = [number for number in online if sizes[number] and number in allowed]
    cpus_near = defaultdict[int, set[int]](set)
    for number in online:
        if cpus := _parse_list((folder / f"node{number}/cpulist").read_text()) & os.sched_getaffinity(0):
            distances = dict(
                zip(online, map(int, (folder / f"node{number}/distance").read_text().split()), strict=True)
            )
            cpus_near[min(with_memory, key=distances.__getitem__)] |= cpus
    return tuple(
        NumaNode(number, frozenset(cpus), _count_cores(root, cpus), sizes[number])
        for number, cpus in sorted(cpus_near.items())
    )


def _memory_bytes(node_folder: Path) -> int:
    return int(_field(node_folder / "meminfo", "MemTotal").removesuffix("kB")) << 10


def _count_cores(root: Path, cpus: Collection[int]) -> int:
    return len({(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})


def _field(path: Path, name: str) -> str:
    """What follows "name:" on its line, or "" if there is no such line."""
    return path.read_text().partition(f"{name}:")[2].partition("\n")[0].strip()


def _parse_list(text: str) -> set[int]:
    """Such as "0-3,8"."""
    runs = [run.split("-") for run in text.strip().split(",") if run]
    return {number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)}
