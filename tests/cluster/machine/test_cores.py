"""CPU affinity and quotas. A quota is a made-up cgroup file, in a mount namespace of the command's own."""

import os
import subprocess
import sys

import pytest

from bench.serving import Serving
from moesaic.cluster.runtime.ray_session import isolate
from moesaic.router.client import Client
from tests.support.checkpoints import write_granite
from tests.support.compressed import QUANTIZABLE

PINNED = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
_MOUNT = (
    "mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && echo 50000 100000 >cpu.max && mkdir cpu &&"
    ' echo 50000 >cpu/cpu.cfs_quota_us && echo 100000 >cpu/cpu.cfs_period_us && cd "$OLDPWD" && exec "$@"'
)
HALF_A_CORE = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh"]
MOESAIC = [sys.executable, "-m", "moesaic.cluster"]
_PRINT_CORES = "from moesaic.cluster.runtime.nodes import find_nodes; print(asyncio.run(find_nodes())[0].cpus)"

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


@pytest.fixture
def half_a_core():
    if subprocess.run([*HALF_A_CORE, "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace")
    return HALF_A_CORE


def output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=250, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/slice/job", {"slice/cpu.max": "300000 100000", "slice/job/cpu.max": "500000 100000"}, 3),
        ("3:cpu,cpuacct:/hidden/job", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_tightest_of_the_affinity_and_the_quotas_counts(tmp_path, monkeypatch, membership, files, expected):
    from moesaic.cluster.machine.limits import usable_cores

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected


@pytest.mark.slow
def test_it_serves_on_half_a_core(tiny, half_a_core):
    serving = Serving(str(tiny), command=[*half_a_core, *MOESAIC], settings={"experts.workers": 0})
    with serving, Client(serving.wait_until_ready().address) as client:
        assert len(client.generate("hello", max_tokens=3, ignore_eos=True).token_ids) == 3


@pytest.mark.slow
@needs_two_cores
def test_a_node_has_only_the_cores_of_its_affinity_whatever_ray_offers(tmp_path):
    start = (
        "import asyncio, ray, tempfile; folder = tempfile.TemporaryDirectory(dir='/tmp');"
        "ray.init('local', num_cpus=2, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=folder.name)"
    )
    code = f"{start}; {_PRINT_CORES}; ray.shutdown()"
    assert output(*PINNED, sys.executable, "-c", code, env=os.environ | isolate(tmp_path)) == "1\n"


@pytest.mark.slow
@needs_two_cores
def test_a_plan_for_this_machine_counts_its_quota(tiny, half_a_core):
    assert "(1 core," in output(*half_a_core, *MOESAIC, "plan", tiny)


@pytest.mark.slow
@needs_two_cores
def test_a_conversion_keeps_its_threads_within_the_quota(half_a_core, tmp_path):
    code = (
        "import sys, torch; from moesaic.cluster.cli import app;"
        "app(sys.argv[1:], standalone_mode=False); print(torch.get_num_threads())"
    )
    source = write_granite(tmp_path / "source", **QUANTIZABLE)
    arguments = ["convert", source, tmp_path / "int8", "--quantization", "int8"]
    assert output(*half_a_core, sys.executable, "-c", code, *arguments).splitlines()[-1] == "1"
