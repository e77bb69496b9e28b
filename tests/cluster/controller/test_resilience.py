"""One detached cluster on a real Ray, under load all the while: it is hurt and resized, and no stream notices."""

import contextlib
import os
import signal

import psutil
import pytest

from bench.harness.checked_streams import Streams, await_settled, kill, ready_workers
from moesaic.router.client import Client, InvalidRequestError, UnavailableError
from tests.support.clusters import http_get, wait_for
from tests.support.detached import detached
from tests.support.exactness import REQUESTS
from tests.support.processes import is_alive, moesaic

pytestmark = pytest.mark.slow

SETTINGS = [
    "router={grpc_port: 0, http_port: 0, replicas: 2}",
    "attention={kv_cache: 64MiB, threads: 1}",
    "experts.threads=1",
    "autoscale={enabled: true, down_after_s: 3, attention: {max: 3, target_qps: 1000}, experts: {min: 2, max: 2}}",
    "log.level=warning",
    "replace_after_s=8",
]


@pytest.fixture(scope="module", params=["shm", "tcp", "gloo"])
def running_cluster(tiny, request):
    """A function that gives the shared cluster, and starts another if a test has stopped that."""
    clusters = []

    def get():
        if not clusters or not is_alive(clusters[-1].daemon):
            clusters.append(
                cluster := stack.enter_context(detached(tiny, [*SETTINGS, f"exchange.link={request.param}"]))
            )
            cluster.client = stack.enter_context(Client(cluster.address))
            cluster.streams = Streams(cluster.client, REQUESTS[:3])
        return clusters[-1]

    with contextlib.ExitStack() as stack:
        yield get


@pytest.fixture
def on_one_link(request):
    """For a test in which the kind of link plays no part."""
    if request.node.callspec.params["running_cluster"] != "shm":
        pytest.skip("it runs on shm")


@pytest.fixture
def cluster(running_cluster):
    cluster = running_cluster()
    cluster.client.autoscale(paused=True, attention_min=1)
    return cluster


@pytest.fixture
def client(cluster):
    return cluster.client


@pytest.fixture
def streams(cluster):
    cluster.streams.faults.clear()
    with cluster.streams as streams:
        yield streams
    assert not streams.faults, cluster.log.read_text()


def resize(client, attention, experts):
    """Each test starts from sizes of its own. In this file's order, most find them already."""
    client.scale(attention=attention, experts=experts)
    await_settled(client)


def share_evenly(client, workers):
    """The 24 experts, and a few more copies of hot ones."""
    held = [worker.experts for worker in ready_workers(client, "expert")]
    return len(held) == workers and max(held) - min(held) <= 1 and 24 <= sum(held) <= 24 * min(workers, 1.5)


def suspects(client):
    return [worker.id for worker in client.status().workers if worker.suspect]


def test_a_killed_expert_worker_is_replaced_under_a_new_id(client, streams):
    resize(client, attention=1, experts=2)
    lost, kept = ready_workers(client, "expert")
    await_settled(client, without=kill(client, "expert"))
    wait_for(lambda: share_evenly(client, 2))
    old, new = ready_workers(client, "expert")
    assert (old.id, old.pid) == (kept.id, kept.pid)
    assert int(new.id.removeprefix("expert-")) > max(int(own.id.removeprefix("expert-")) for own in (lost, kept))


def test_both_pools_grow(cluster, client, streams):
    resize(client, attention=1, experts=2)
    result = moesaic("scale", "--attention", 3, "--experts", 4, "--address", cluster.address)
    assert result.stdout.split("kernels")[-1].count(" ready ") == 7
    wait_for(lambda: share_evenly(client, 4))


@pytest.mark.parametrize("role", ["expert", "attention"])
def test_a_frozen_worker_is_passed_over_and_taken_back(client, streams, role):
    resize(client, attention=3, experts=4)
    worker = ready_workers(client, role)[0]
    os.kill(worker.pid, signal.SIGSTOP)
    try:
        streams.await_turn()
        wait_for(lambda: worker.id in suspects(client))
    finally:
        os.kill(worker.pid, signal.SIGCONT)
    await_settled(client)


@pytest.mark.usefixtures("on_one_link")
def test_nothing_shrinks_until_a_worker_that_stays_frozen_is_given_up(client, streams):
    resize(client, attention=3, experts=4)
    worker = ready_workers(client, "expert")[0]
    os.kill(worker.pid, signal.SIGSTOP)
    wait_for(lambda: worker.id in suspects(client))
    client.scale(attention=2, experts=1)
    while worker.id in (states := {own.id: own.state for own in client.status().workers}):
        assert list(states.values()) == ["ready"] * 7
        streams.await_turn()
    await_settled(client)
    assert share_evenly(client, 1)
    wait_for(lambda: not psutil.pid_exists(worker.pid))


def test_serving_goes_on_without_a_controller_and_its_successor_adopts_the_workers(client, streams):
    resize(client, attention=2, experts=1)
    before = client.status()
    os.kill(before.controller.pid, signal.SIGKILL)
    lost = kill(client, "attention")
    streams.await_turn()
    client.scale(attention=1, experts=2)
    await_settled(client, without=lost)
    after = client.status()
    assert (after.controller.epoch, after.scaling.autoscaler) == (before.controller.epoch + 1, "paused")
    assert len({w.pid for w in after.workers} & {w.pid for w in before.workers}) == 2


@pytest.mark.usefixtures("on_one_link")
def test_bad_orders_are_refused_by_name(client):
    wanted = client.status().scaling.pools["attention"].wanted
    for order, cause in [
        (lambda: client.scale(), "give a size"),
        (lambda: client.scale(attention=wanted + 1, experts=0), "experts must be from 1"),
        (lambda: client.autoscale(paused=False, attention_min=9), "above its max of 3"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            order()
    scaling = client.status().scaling
    assert (scaling.pools["attention"].wanted, scaling.autoscaler) == (wanted, "paused")


@pytest.mark.usefixtures("on_one_link")
def test_the_autoscaler_sums_the_routers_and_follows_its_bounds(cluster, client):
    resize(client, attention=1, experts=2)
    status = client.status()
    client.autoscale(paused=False)
    with pytest.raises(InvalidRequestError, match="pause it first"):
        client.scale(attention=2)
    wait_for(lambda: not client.status().scaling.offered_qps)
    with Client(status.routers[1].grpc_address) as other:
        wait_for(lambda: other.generate("a", max_tokens=1) and client.status().scaling.offered_qps)
    assert "autoscaler is on" in moesaic("autoscale", "--attention-min", 2, "--address", cluster.address).stdout
    wait_for(lambda: "the minimum is 2" in client.status().scaling.decisions[-1].reason)
    client.autoscale(attention_min=1)
    wait_for(lambda: client.status().scaling.decisions[-1].after == 1)
    grown = status.scaling.pools["attention"].grown + 1
    metrics = http_get(f"http://{status.http_address}/metrics")[1]
    assert f'moesaic_pool_grown_total{{role="attention"}} {grown}.0' in metrics


@pytest.mark.usefixtures("on_one_link")
def test_a_dead_router_frees_its_requests_and_is_replaced_on_its_ports(client):
    router = client.status().routers[1]
    with Client(router.grpc_address, resume_timeout_s=0) as other:
        stream = other.stream([5], ignore_eos=True, n=8)
        next(stream)
        os.kill(router.pid, signal.SIGKILL)
        with pytest.raises(UnavailableError):
            list(stream)
    wait_for(lambda: not client.status().kv_cache_usage)
    [new] = wait_for(lambda: [own for own in client.status().routers[1:] if own.pid != router.pid], 100)
    assert new.grpc_address == router.grpc_address


def test_sigterm_drains_and_leaves_nothing(cluster, client):
    log, daemon = cluster.log, cluster.daemon
    family, stream = daemon.children(recursive=True), client.stream([5], max_tokens=500, ignore_eos=True)
    next(stream)
    daemon.terminate()
    assert len(list(stream)) == 499
    wait_for(lambda: not any(map(is_alive, [daemon, *family])), 60)
    assert log.read_text().endswith("Stopped.\n")
    assert "Traceback" not in log.read_text()
