"""What Moesaic asks of Ray's autoscaler, judged by that autoscaler's own scheduler on the shipped AWS file."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from moesaic.cluster.layout.node_assignment import Resources
from moesaic.cluster.runtime import nodes
from moesaic.cluster.runtime.ray_session import isolate
from moesaic.protos.errors import ConfigError
from tests.support.autoscaler import Cloud

ROOT = Path(__file__).parents[3]
ON_GPU, ON_CPU = Resources("attention", "cuda"), Resources("expert", "cpu")
OTHER_JOBS = [{"CPU": 1}]


@pytest.fixture
def make_cloud(monkeypatch):
    def make(least=1, most=2, head_cpus=0, cpu_nodes=0, **options):
        """Its `gpu` nodes have 8 GPUs, and its `cpu` nodes 16 cores."""
        config = yaml.safe_load((ROOT / "deploy" / "ray" / "aws.yaml").read_text())
        types = config["available_node_types"]
        types["head"]["resources"]["CPU"] = head_cpus
        types["gpu"] |= {"min_workers": least, "max_workers": most}
        types["cpu"] = {"resources": {"CPU": 16}, "max_workers": cpu_nodes, "node_config": {}}
        return Cloud(config | {"max_workers": most + cpu_nodes}, monkeypatch, **options)

    monkeypatch.chdir(ROOT)
    return make


def grow(cloud, gpu_workers=0, cpu_workers=0, standing=(), rounds=40):
    """The first nodes are full. A later one takes a GPU worker for each GPU, and one CPU worker."""
    first = len(cloud.nodes())
    for _ in range(rounds):
        new = cloud.nodes()[first:]
        unmet = [ON_GPU] * (gpu_workers - sum(node.gpus for node in new)) + [ON_CPU] * (cpu_workers - len(new))
        nodes.ask_for_nodes(cloud.nodes(), unmet, [(shape, {}) for shape in standing])
        cloud.run_round()


@pytest.mark.parametrize(
    ("workers", "most", "expected"), [(1, 2, 2), (8, 2, 2), (9, 2, 2), (100, 2, 2), (9, 9, 3), (33, 4, 4), (5, 1, 1)]
)
def test_it_gets_the_nodes_that_the_workers_need_or_all_that_it_may_have(make_cloud, workers, most, expected):
    grow(cloud := make_cloud(most=most), gpu_workers=workers)
    assert cloud.launched("gpu") == expected


def test_nodes_within_the_limit_are_all_launched_at_once(make_cloud):
    grow(cloud := make_cloud(most=5), gpu_workers=32, rounds=1)
    assert cloud.launched("gpu") == 5


def test_gpus_at_their_limit_do_not_hold_back_the_nodes_for_cpu_workers(make_cloud):
    grow(cloud := make_cloud(most=1, cpu_nodes=5), gpu_workers=3, cpu_workers=2)
    assert (cloud.launched("gpu"), cloud.launched("cpu")) == (1, 2)


def test_a_node_with_fewer_usable_cores_than_ray_counts_is_still_taken_as_full(make_cloud):
    cloud = make_cloud(least=0, most=0, head_cpus=16, cpu_nodes=5)
    nodes.ask_for_nodes([replace(node, cpus=2) for node in cloud.nodes()], [ON_CPU], [])
    cloud.run_round()
    assert cloud.launched("cpu") == 1


def test_another_jobs_request_is_kept_and_put_back(make_cloud):
    cloud = make_cloud()
    grow(cloud, gpu_workers=20, standing=OTHER_JOBS, rounds=5)
    assert cloud.launched("gpu") == 2
    assert OTHER_JOBS[0] in cloud.requested()
    grow(cloud, standing=OTHER_JOBS, rounds=1)
    assert cloud.requested() == OTHER_JOBS


def await_nodes(cloud, count, monkeypatch):
    """Each pause is a round of the autoscaler, and takes a minute."""

    async def find_nodes():
        return cloud.nodes()

    clock = SimpleNamespace(sleep=lambda _: cloud.run_round(), monotonic=lambda: 60 * cloud.round)
    monkeypatch.setattr(nodes, "time", clock)
    monkeypatch.setattr(nodes, "find_nodes", find_nodes)
    nodes.await_nodes(count)


@pytest.mark.parametrize("least", [0, 1])
def test_min_nodes_brings_that_many_nodes_and_then_withdraws_its_request(make_cloud, monkeypatch, least):
    await_nodes(cloud := make_cloud(least=least, most=5), 3, monkeypatch)
    assert (cloud.launched("gpu"), cloud.requested()) == (3, [])


def test_min_nodes_brings_nodes_that_are_smaller_than_the_head(make_cloud, monkeypatch):
    await_nodes(cloud := make_cloud(least=0, most=0, head_cpus=64, cpu_nodes=5), 3, monkeypatch)
    assert cloud.launched("cpu") == 2


def test_min_nodes_beyond_the_clouds_limit_gives_up_and_puts_back_another_jobs_request(make_cloud, monkeypatch):
    cloud = make_cloud()
    cloud.request(OTHER_JOBS)
    with pytest.raises(ConfigError, match="only 2 of 3 nodes have joined"):
        await_nodes(cloud, 3, monkeypatch)
    assert cloud.requested() == OTHER_JOBS


_ON_A_REAL_RAY = """
import tempfile, ray
from moesaic.cluster.layout.node_assignment import Resources
from moesaic.cluster.runtime import nodes
from tests.support.clusters import wait_for

def asked_gpus():
    nodes.ask_for_nodes([], [Resources("attention", "cuda")] * 9, [])
    return len(nodes.standing_request())

with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    ray.init("local", num_gpus=4, include_dashboard=False, object_store_memory=80 << 20, num_cpus=4, _temp_dir=folder)
    first = asked_gpus()
    wait_for(lambda: asked_gpus() == 4, 100, interval_s=0.5)
    print("asked for", first, "and then", len(nodes.standing_request()))
    ray.shutdown()
"""


@pytest.mark.slow
def test_a_real_autoscalers_refusal_is_read(tmp_path):
    """Its only node has four made-up GPUs, and it can launch no other."""
    env = os.environ | isolate(tmp_path) | {"RAY_enable_autoscaler_v2": "1"}
    result = subprocess.run([sys.executable, "-c", _ON_A_REAL_RAY], cwd=ROOT, env=env, capture_output=True, text=True)
    assert "asked for 9 and then 4" in result.stdout, result.stderr
