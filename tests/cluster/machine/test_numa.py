"""Finding NUMA nodes in made-up trees of /sys and /proc, and binding a real process on this machine."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bench.serving import Serving
from moesaic.cluster.machine.binding import Binding
from moesaic.cluster.machine.numa import find_numa_nodes, worth_binding
from moesaic.router.client import Client
from tests.support.clusters import wait_for
from tests.support.numa_machines import GIB, write_machine

TWO_SOCKETS = {"nodes": [(32, 256)] * 2}
SNC3 = {"nodes": [(43, 128), (43, 128), (42, 128)] * 2, "per_socket": 3}  # Xeon 6980P
NPS4 = {"nodes": [(16, 64)] * 8, "per_socket": 4}  # EPYC 7763
THREADRIPPER = {"nodes": [(8, 64), (8, 0), (8, 64), (8, 0)], "per_socket": 2}  # 2990WX
WITH_CXL = {"nodes": [(32, 256), (32, 256), (0, 512)]}


@pytest.fixture
def find(tmp_path, monkeypatch):
    def find(machine, cpus=None, quota=1024):
        write_machine(tmp_path, **machine)
        allowed = set(cpus or range(2 * sum(cores for cores, _ in machine["nodes"])))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed)
        return worth_binding(find_numa_nodes(tmp_path), min(quota, len(allowed)))

    return find


@pytest.mark.parametrize(
    ("machine", "limits", "cores"),
    [
        pytest.param(TWO_SOCKETS, {}, {0: 32, 1: 32}, id="two sockets"),
        pytest.param(SNC3, {}, dict(enumerate([43, 43, 42] * 2)), id="sub-NUMA clusters"),
        pytest.param(NPS4, {}, dict.fromkeys(range(8), 16), id="NPS4"),
        pytest.param(THREADRIPPER, {}, {0: 16, 2: 16}, id="cores without memory join the nearest"),
        pytest.param(WITH_CXL, {}, {0: 32, 1: 32}, id="memory without cores gets no worker"),
        pytest.param(TWO_SOCKETS, {"cpus": range(24, 42)}, {0: 8, 1: 10}, id="a cpuset in parts of two nodes"),
        pytest.param(NPS4, {"cpus": range(64, 128)}, dict.fromkeys(range(4, 8), 16), id="a cpuset of one socket"),
        pytest.param(TWO_SOCKETS, {"quota": 24}, {0: 12, 1: 12}, id="a quota is divided"),
        pytest.param(NPS4 | {"allowed_memory": "0,4"}, {}, {0: 64, 4: 64}, id="a cpuset with some of the memory"),
        pytest.param({"nodes": [(64, 512)]}, {}, {}, id="one node"),
        pytest.param(TWO_SOCKETS, {"cpus": range(32)}, {}, id="a cpuset in one node"),
        pytest.param(TWO_SOCKETS, {"cpus": range(36)}, {}, id="a lopsided cpuset"),
        pytest.param(NPS4, {"quota": 16}, {}, id="a small quota"),
        pytest.param(TWO_SOCKETS | {"allowed_memory": "1"}, {}, {}, id="the memory of one node"),
        pytest.param(TWO_SOCKETS | {"policy": "interleave:0-1"}, {}, {}, id="started under numactl"),
    ],
)
def test_workers_get_the_physical_cores_of_the_numa_nodes_that_they_may_use(find, machine, limits, cores):
    assert {node.number: node.cores for node in find(machine, **limits)} == cores


def test_a_numa_node_has_its_allowed_hyperthreads_and_its_memory(find):
    first, second = find(TWO_SOCKETS, cpus=[*range(24, 40), *range(88, 100)])
    assert (first.cpus, first.cores, first.memory_bytes) == ({*range(24, 32), *range(88, 96)}, 8, 256 * GIB)
    assert (second.cpus, second.cores) == ({*range(32, 40), *range(96, 100)}, 8)


@pytest.mark.parametrize("name", ["proc/self/numa_maps", "sys/devices/system/node/node1/meminfo"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_text("")], ids=["missing", "empty"])
def test_a_machine_that_hides_its_topology_counts_as_one_node(find, tmp_path, name, damage):
    assert find(TWO_SOCKETS)
    damage(tmp_path / name)
    assert find_numa_nodes(tmp_path) == ()


def test_only_its_own_pages_on_other_nodes_count_as_elsewhere(find, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, cpus: None)
    monkeypatch.setattr(platform, "machine", lambda: "unknown")
    binding = Binding(find(NPS4)[4:])
    (tmp_path / "proc/self/numa_maps").write_text(
        "7f00 default file=/lib/libc.so mapped=50 N0=50 kernelpagesize_kB=4\n"
        "7f10 interleave:4-7 anon=903 dirty=903 N0=1 N3=2 N4=900 kernelpagesize_kB=4\n7f20 default\n"
    )
    assert (str(binding), binding.bytes_elsewhere(tmp_path)) == ("4-7 (cores only)", 3 << 12)


# Binds itself to one CPU of a real NUMA node, and prints what an older thread and a newer one then have.
_BOUND = """
import dataclasses, json, mmap, os, sys, ctypes
from concurrent.futures import ThreadPoolExecutor
from moesaic.cluster.machine.binding import Binding
from moesaic.cluster.machine.numa import find_numa_nodes

def look():
    memory = mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE)
    memory[0] = 1
    return sorted(os.sched_getaffinity(0)), open("/proc/thread-self/numa_maps").readline().split()[1]

node = find_numa_nodes()[0]
node = dataclasses.replace(node, cpus=frozenset([max(node.cpus)]))
nodes = [node]
older = ThreadPoolExecutor(1)
older.submit(look).result()
exec(sys.argv[1])
binding = Binding(nodes)
older.submit(binding.include_this_thread).result()
seen = [thread.submit(look).result() for thread in (older, ThreadPoolExecutor(1))]
print(json.dumps([str(binding), binding.refusal, binding.bytes_elsewhere(), seen]))
"""
# A seccomp filter that refuses set_mempolicy, as Docker's does.
_FORBID = """
import struct
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 238), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
"""


def bind_for_real(preparation=""):
    result = subprocess.run([sys.executable, "-c", _BOUND, preparation], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def here():
    if not (nodes := find_numa_nodes()):
        pytest.skip("this machine does not show its NUMA nodes")
    return nodes[0].number, [max(nodes[0].cpus)]


@pytest.mark.parametrize(("copies", "policy"), [(1, "prefer"), (2, "interleave")])
def test_all_threads_and_their_memory_are_bound(here, copies, policy):
    number, cpus = here
    _, refusal, _, seen = bind_for_real(f"nodes *= {copies}")
    if refusal == "set_mempolicy: Operation not permitted":
        pytest.skip("this container forbids memory policies")
    assert (refusal, seen) == ("", [[cpus, f"{policy}:{number}"]] * 2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter has x86's number for the call")
def test_where_memory_policies_are_forbidden_the_threads_are_still_bound(here):
    number, cpus = here
    shown, refusal, _, seen = bind_for_real(_FORBID)
    assert (shown, refusal) == (f"{number} (cores only)", "set_mempolicy: Operation not permitted")
    assert seen == [[cpus, "default"]] * 2


def test_a_process_whose_cpus_have_been_taken_away_stays_unbound(here):
    shown, refusal, _, seen = bind_for_real("nodes = [dataclasses.replace(node, cpus=frozenset([1 << 16]))]")
    assert (shown, refusal) == ("", "sched_setaffinity: Invalid argument")
    assert seen == [[sorted(os.sched_getaffinity(0)), "default"]] * 2


# Runs Moesaic as if two CPUs of this machine's first NUMA node were a node each.
_SPLIT = """
import dataclasses
from moesaic.cluster.machine import numa
numa.worth_binding = lambda nodes, cores: tuple(
    dataclasses.replace(nodes[0], cpus=frozenset([cpu]), cores=1) for cpu in sorted(nodes[0].cpus)[:2]
)
from moesaic.cluster.cli import main
main()
"""


@pytest.mark.slow
def test_served_workers_are_bound_and_so_is_the_replacement_of_one_that_is_killed_in_mid_stream(tiny, here):
    cpus = sorted(find_numa_nodes()[0].cpus)[:2]
    if len(cpus) < 2:
        pytest.skip("it needs two cores")

    def experts():
        return [own for own in client.status().workers if (own.role, own.state) == ("expert", "ready")]

    def cpus_of(worker):
        return sorted({cpu for own in psutil.Process(worker.pid).threads() for cpu in os.sched_getaffinity(own.id)})

    serving = Serving(str(tiny), command=[sys.executable, "-c", _SPLIT])
    with serving, Client(serving.wait_until_ready().address) as client:
        first, second = experts()
        assert (cpus_of(first), cpus_of(second), first.threads) == (cpus[:1], cpus[1:], 1)
        assert "experts  numa" in serving.output
        policies = {path.read_text().split()[1] for path in Path(f"/proc/{first.pid}/task").glob("*/numa_maps")}
        assert f"prefer:{here[0]}" in policies or "cores only" in first.numa

        options = {"max_tokens": 300, "ignore_eos": True, "seed": 1}
        expected = list(client.generate("hello", **options).token_ids)
        stream = client.stream("hello", **options)
        tokens = list(next(stream).token_ids)
        psutil.Process(first.pid).kill()
        assert tokens + [token for reply in stream for token in reply.token_ids] == expected
        [new] = wait_for(lambda: [own for own in experts() if own.id not in (first.id, second.id)], 120, 0.2)
        assert (cpus_of(new), new.numa) == (cpus[:1], first.numa)
