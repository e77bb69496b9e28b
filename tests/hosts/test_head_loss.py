"""`ray up` with a real Redis, onto two machines, whose head is powered off. The tests are the steps of one story."""

import json
from types import SimpleNamespace

import pytest

from bench.harness.checked_streams import Streams, await_settled, await_true, ready_workers
from bench.harness.network_namespaces import OUTSIDE
from tests.hosts.machines import make_machines
from tests.hosts.ray_up import MODEL, RayUp
from tests.support.exactness import REQUESTS
from tests.support.redis_server import PASSWORD, needs_redis, redis_server

pytestmark = [needs_redis, pytest.mark.timeout(900)]

CONFIG = {
    "model": str(MODEL),
    "cpu_workers_per_node": 1,
    "router": {"replicas": 2},
    "attention": {"workers": 2, "kv_cache": "64MiB"},
    "experts": {"workers": 2},
}
LONG = [(prompt, options | {"max_tokens": 200}) for prompt, options in REQUESTS[:3]]


@pytest.fixture(scope="module")
def cluster(tiny, shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    with make_machines(2, folder, shared) as (head, other), redis_server(folder / "redis", OUTSIDE) as redis:
        (folder / "moesaic-redis.env").write_text(f"REDIS_ADDRESS={redis.address}\nREDIS_PASSWORD={PASSWORD}\n")
        ray = RayUp(folder, [head, other], tiny, json.dumps(CONFIG), {"# ~/.moesaic/redis.env": "~/.moesaic/redis.env"})
        ray("up", "--yes", "--no-config-cache")
        with ray.client(other, "client") as client, ray.client(other, "admin") as admin:
            yield SimpleNamespace(head=head, other=other, redis=redis, ray=ray, client=client, admin=admin)


def processes_on(machine, status):
    return {(own.id, own.pid) for own in (*status.workers, *status.routers) if own.node == machine.address}


def test_streams_through_another_hosts_router_are_unchanged_while_the_head_is_off_and_comes_back(cluster):
    before = cluster.admin.status()
    assert len(processes_on(cluster.head, before)) == len(processes_on(cluster.other, before)) == 3
    with Streams(cluster.client, LONG) as streams:
        await_true(lambda: min(streams.tokens) > 0 and max(streams.tokens) < 150)
        with cluster.head.powered_off():
            streams.await_turn()
            streams.await_turn()  # of streams that began without a head
        output = cluster.ray("up", "--yes", "--no-config-cache")
        streams.await_turn()
    assert not streams.faults
    assert streams.longest_pause_s > 1  # they had used the head's workers
    assert "Took over" in output
    assert "Traceback" not in output

    await_settled(cluster.admin)
    after = cluster.admin.status()
    assert after.controller.epoch > before.controller.epoch
    assert processes_on(cluster.other, after) == processes_on(cluster.other, before)
    assert len(processes_on(cluster.head, after)) == 3
    with cluster.ray.client(cluster.head, "client") as client:
        assert client.generate("a", max_tokens=1).token_ids


def test_afterwards_a_killed_worker_is_replaced(cluster):
    [victim] = [own for own in ready_workers(cluster.admin, "attention") if own.node == cluster.other.address]
    with Streams(cluster.client, LONG) as streams:
        await_true(lambda: min(streams.tokens) > 0)
        cluster.other.process(victim.pid).kill()
        await_true(lambda: victim.id not in {own.id for own in cluster.admin.status().workers})
        await_settled(cluster.admin)
    assert not streams.faults


def test_a_node_would_wait_an_hour_for_its_head(cluster):
    [router] = [own for own in cluster.admin.status().routers if own.node == cluster.other.address]
    raylet = cluster.other.process(router.pid).parent()
    assert raylet.environ()["RAY_gcs_rpc_server_reconnect_timeout_s"] == "3600"


def test_redis_has_had_the_clusters_state_and_no_key(cluster):
    history = cluster.redis.history()
    assert b"attention-" in history
    token = (cluster.head.home / ".ray" / "auth_token").read_text().strip()
    assert not [key for key in (cluster.ray.key("client"), cluster.ray.key("admin"), token) if key.encode() in history]


def test_stop_ends_the_workers_and_routers_of_both_controllers(cluster):
    assert "Stopped." in cluster.ray("exec", "moesaic stop")
    names = ("ray::ActorHost", "ray::_ControllerHost", "moesaic.cluster")

    def left():
        lines = [*cluster.head.processes(), *cluster.other.processes()]
        return [line for line in lines if any(name in line for name in names)]

    await_true(lambda: not left(), 60)
