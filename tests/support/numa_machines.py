"""Machines with several NUMA nodes: as Linux describes them, and as the layout sees them."""

from moesaic.cluster.layout.node_assignment import Node
from moesaic.cluster.machine.numa import NumaNode

GIB = 1 << 30


def write_machine(root, nodes, per_socket=1, allowed_memory="", policy="default"):
    """`nodes` has each NUMA node's cores and GiB. As on Xeons and EPYCs, all second hyperthreads are numbered last."""
    all_cores = sum(cores for cores, _ in nodes)
    everything = f"0-{len(nodes) - 1}"
    files = {
        "proc/self/numa_maps": f"55d0c0a00000 {policy} file=/usr/bin/python3 mapped=31 N0=31 kernelpagesize_kB=4",
        "proc/self/status": f"Mems_allowed:\t00000003\nMems_allowed_list:\t{allowed_memory or everything}",
        "sys/devices/system/node/online": everything,
    }
    first = 0
    for number, (cores, gib) in enumerate(nodes):
        folder = f"sys/devices/system/node/node{number}"
        runs = [f"{start}-{start + cores - 1}" for start in (first, first + all_cores) if cores]
        sockets = [12 if other // per_socket == number // per_socket else 32 for other in range(len(nodes))]
        sockets[number] = 10
        files[f"{folder}/cpulist"] = ",".join(runs)
        files[f"{folder}/distance"] = " ".join(map(str, sockets))
        files[f"{folder}/meminfo"] = f"Node {number} MemTotal:   {gib << 20} kB\nNode {number} MemFree:  0 kB"
        first += cores
    for cpu in range(2 * all_cores):
        core = cpu % all_cores
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{core},{core + all_cores}"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def numa_machine(count, cores=32, gib=64, name="a", gpus=0):
    """With `count` NUMA nodes, each of so many cores and GiB, and with two hyperthreads in a core."""
    cpus = [frozenset(range(2 * cores * number, 2 * cores * (number + 1))) for number in range(count)]
    numa = tuple(NumaNode(number, own, cores, gib * GIB) for number, own in enumerate(cpus))
    return Node(name, name, 2 * cores * count, count * gib * GIB, gpus, numa)
