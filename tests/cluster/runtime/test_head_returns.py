"""A detached cluster on a Ray with a real Redis, whose head goes away. The tests are the steps of one story."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from bench.harness.checked_streams import Streams, await_settled, await_true, kill, ready_workers
from moesaic.router.client import Client
from tests.cluster.runtime.ray_with_redis import RayWithRedis
from tests.support.exactness import REQUESTS
from tests.support.processes import is_alive, moesaic
from tests.support.redis_server import PASSWORD, free_port, needs_redis, redis_server

pytestmark = [pytest.mark.slow, needs_redis]

KEY = "sk-not-for-redis"
SETTINGS = ["attention={workers: 2, kv_cache: 64MiB}", "experts.workers=0", "cpu_workers_per_node=1"]
_READ_SECRET = """
import ray, sys
ray.init(sys.argv[1], log_to_driver=False)
[name] = [own for own in ray.util.list_named_actors(all_namespaces=True) if own["name"].startswith("router#")]
print(ray.get(ray.get_actor(**name).settings.remote()).secret)
"""


class Cluster:
    def __init__(self, model, home, ray):
        self.ray, self.port, self.daemons = ray, free_port(), []
        (home / "keys.yaml").write_text(f"tenants: {{only: {{key: {KEY}, admin: true}}}}")
        settings = [
            *SETTINGS,
            f"router={{grpc_port: {self.port}, http_port: {free_port()}, keys_file: {home}/keys.yaml}}",
        ]
        self._arguments = [model, "--detach", "--ray-address", ray.address, "--min-nodes=2"]
        self._arguments += [f"--set={setting}" for setting in settings]
        self.client = Client(f"127.0.0.1:{self.port}", api_key=KEY)

    def serve(self, *arguments):
        """Returns the output."""
        result = moesaic("serve", *self._arguments, *arguments, env=self.ray.env)
        if started := re.search(r"Log: +(\S+) \(process (\d+)", result.stdout):
            self.daemons.append(SimpleNamespace(log=Path(started[1]), process=psutil.Process(int(started[2]))))
        return result.stdout + result.stderr

    def workers(self):
        return {psutil.Process(own.pid) for own in ready_workers(self.client, "attention")}

    def close(self):
        self.client.close()
        for daemon in self.daemons:
            if is_alive(daemon.process):
                daemon.process.kill()
            daemon.log.unlink()


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with (
        redis_server(home / "redis") as redis,
        RayWithRedis(home, free_port(), redis.address, PASSWORD) as ray,
        contextlib.closing(Cluster(tiny, home, ray)) as cluster,
    ):
        cluster.redis = redis
        output = cluster.serve()
        assert "Ready in" in output, output
        yield cluster


def test_without_the_gcs_streams_go_on_and_a_lost_worker_is_replaced_once_it_is_back(cluster):
    before = cluster.client.status()
    workers = cluster.workers()
    with Streams(cluster.client, REQUESTS[:2]) as streams:
        cluster.ray.do("kill_gcs")
        streams.await_turn()
        victim = kill(cluster.client, "attention")
        await_true(lambda: len(ready_workers(cluster.client, "attention")) == 1)
        streams.await_turn()
        cluster.ray.do("start_gcs")
        await_settled(cluster.client, without=victim)
    assert not streams.faults
    after = cluster.client.status()
    assert (after.controller.pid, after.routers[0].pid) == (before.controller.pid, before.routers[0].pid)
    assert len(cluster.workers() & workers) == 1


def test_a_second_serve_finds_the_port_taken_while_the_first_lives_and_takes_over_once_it_is_gone(cluster):
    workers = cluster.workers()
    assert "router.grpc_port" in cluster.serve().splitlines()[-1]
    with Streams(cluster.client, REQUESTS[:2]) as streams:
        cluster.daemons[-1].process.kill()
        assert "Took over" in cluster.serve()
    assert not streams.faults
    assert cluster.workers() == workers


def test_after_the_heads_loss_serve_starts_nothing_beside_the_orphan_and_takes_it_over(cluster):
    workers = cluster.workers()
    cluster.ray.do("kill_heads_ray")  # if the controller died at the same instant, Ray could end `serve` without a word
    daemon = cluster.daemons[-1]
    await_true(lambda: not is_alive(daemon.process))
    cluster.ray.do("kill_head")
    assert "Run `moesaic serve` again" in daemon.log.read_text()
    cluster.ray.do("start_head")

    refusal = cluster.serve("--set=router.grpc_port=0").splitlines()[-1]
    assert refusal.startswith("error: a cluster still runs on this Ray without its controller")
    assert f"router.grpc_port={cluster.port}" in refusal
    assert "Took over" in cluster.serve()
    await_settled(cluster.client)
    assert len(cluster.workers() & workers) == 1


def test_redis_has_had_the_state_and_neither_a_key_nor_the_secret(cluster):
    command = [sys.executable, "-P", "-c", _READ_SECRET, cluster.ray.address]
    secret = subprocess.check_output(command, env=cluster.ray.env).split()[-1]
    history = cluster.redis.history()
    assert len(secret) == 64
    assert (b"attention-" in history, secret in history, KEY.encode() in history) == (True, False, False)


def test_a_signal_to_the_new_serve_stops_the_whole_cluster_and_the_next_starts_afresh(cluster):
    daemon = cluster.daemons[-1]
    processes = [*cluster.workers(), psutil.Process(cluster.client.status().controller.pid), daemon.process]
    os.kill(daemon.process.pid, signal.SIGTERM)
    await_true(lambda: not any(map(is_alive, processes)))
    assert daemon.log.read_text().splitlines()[-1] == "Stopped."
    assert "Ready in" in cluster.serve()


def test_a_cluster_of_which_no_process_is_left_is_not_taken_over(cluster):
    processes = cluster.workers()
    cluster.ray.do("kill_head")
    for process in filter(is_alive, processes):
        process.kill()
    cluster.ray.do("start_head")
    assert "Ready in" in cluster.serve("--set=router.http_port=0")
