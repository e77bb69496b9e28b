"""When Ray itself fails, `serve` ends with one line that names the cause."""

import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from bench.serving import Serving
from moesaic.router.client import Client
from tests.support.clusters import wait_for
from tests.support.detached import detached
from tests.support.own_ray import OwnRay
from tests.support.processes import assert_nothing_left_after, is_alive

COLOCATED = {"experts.workers": 0}
DETACHED = ["router={grpc_port: 0, http_port: 0}", "experts.workers=0"]


def child(pid, name):
    return next(process for process in psutil.Process(pid).children() if process.name() == name)


def assert_ends_with(output, cause):
    assert output.splitlines()[-1].startswith("error: "), output
    assert cause in output.splitlines()[-1], output
    assert "Traceback" not in output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_a_killed_process_of_the_private_ray_is_named_and_nothing_is_left(tiny, name):
    with Serving(str(tiny), settings=COLOCATED) as serving:
        assert_nothing_left_after(serving.wait_until_ready(), child(serving.process.pid, name).kill)
        assert_ends_with(serving.output, f"Ray's {name} process was ended by SIGKILL")
        assert serving.process.returncode == 1


@pytest.mark.slow
def test_a_detached_cluster_names_its_killed_raylet(tiny):
    with detached(tiny, DETACHED) as cluster:
        child(cluster.daemon.pid, "raylet").kill()
        wait_for(lambda: not is_alive(cluster.daemon), 60)
        assert_ends_with(cluster.log.read_text(), "Ray's raylet process was ended by SIGKILL")


@pytest.mark.slow
def test_a_killed_raylet_of_a_joined_ray_is_named(tiny, tmp_path):
    with (
        OwnRay(tmp_path) as ray,
        Serving(str(tiny), "--ray-address", ray.address, settings=COLOCATED, env=ray.env) as serving,
    ):
        serving.wait_until_ready()
        ray.raylet.kill()
        assert serving.process.wait(90) == 1
        assert_ends_with(serving.output, "raylet")


@pytest.mark.slow
def test_a_detached_cluster_names_the_killed_raylet_of_a_joined_ray(tiny, tmp_path):
    with OwnRay(tmp_path) as ray, detached(tiny, DETACHED, "--ray-address", ray.address, env=ray.env) as cluster:
        ray.raylet.kill()
        wait_for(lambda: not is_alive(cluster.daemon), 90)
        assert_ends_with(cluster.log.read_text(), "raylet")


@pytest.mark.slow
def test_workers_on_other_nodes_end_when_a_detached_cluster_loses_its_raylet(tiny, tmp_path):
    settings = [*DETACHED, "attention.workers=2", "attention.kv_cache=64MiB", "cpu_workers_per_node=1"]
    with (
        OwnRay(tmp_path, nodes=2) as ray,
        detached(tiny, settings, "--ray-address", ray.address, "--min-nodes=2", env=ray.env) as cluster,
        Client(cluster.address) as client,
    ):
        status = client.status()
        workers = [psutil.Process(worker.pid) for worker in status.workers]
        assert len({worker.ppid() for worker in workers}) == 2
        psutil.Process(status.controller.pid).parent().kill()
        wait_for(lambda: not any(map(is_alive, [cluster.daemon, *workers])), 60)


@pytest.mark.parametrize("options", [[], ["--detach"]], ids=["foreground", "detached"])
def test_a_full_temporary_folder_is_named(tiny, options):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("it needs a mount namespace")
    mount = 'mount -t tmpfs -o size=8k tmpfs "$TMPDIR" && exec "$@"'
    serve = ["-m", "moesaic.cluster", "serve", tiny, *options, *(f"--set={setting}" for setting in DETACHED)]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", sys.executable, *serve]
        result = subprocess.run(
            command, env=os.environ | {"TMPDIR": folder}, capture_output=True, text=True, timeout=100
        )
    assert result.returncode == 1
    assert_ends_with(result.stdout + result.stderr, f"the temporary folder {folder} is full")
