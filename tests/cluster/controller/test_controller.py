"""The controller's decisions, on a simulated cluster and in virtual time."""

import asyncio
import itertools
import pickle

import pytest

from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.admin_pb2 import AutoscaleRequest, ScaleRequest, StopRequest
from tests.cluster.controller.fake_cluster import NODES, FakeCluster
from tests.cluster.controller.fake_processes import FakeRouter
from tests.cluster.controller.virtual_time import in_virtual_time


def states(cluster):
    return {worker.id: worker.state for worker in cluster.status.workers}


def suspects(cluster):
    return [worker.id for worker in cluster.status.workers if worker.suspect]


@in_virtual_time
async def test_a_foreground_cluster_saves_nothing_and_still_replaces_workers(start):
    cluster = await start(is_detached=False)
    cluster.record()
    cluster.hosts["attention-0"].die()
    await cluster.settle()
    assert states(cluster) == {"attention-1": "ready", "expert-0": "ready", "expert-1": "ready"}
    await cluster.stop()
    assert not [call for _, call in cluster.steps if call.startswith(("save", "load "))]


@in_virtual_time
async def test_an_idle_cluster_saves_nothing_however_its_measurements_change(start):
    cluster = await start({"autoscale.enabled": True})
    await asyncio.sleep(5)
    cluster.record()
    cluster.qps, cluster.expert_rows = 5, [[1] * 8] * 3
    await asyncio.sleep(30)
    assert cluster.status.scaling.offered_qps
    assert not [call for _, call in cluster.steps if call.startswith("save")]


@in_virtual_time
async def test_what_is_observed_is_not_saved_and_a_successor_finds_it_again(start):
    cluster = await start()
    before = cluster.status
    saved = pickle.loads(cluster.store["state-1"])
    assert {(worker.pid, worker.address) for worker in saved.active_workers} == {(0, None)}
    cluster.kill_controller()
    await cluster.settle()
    assert (cluster.status.workers, cluster.status.routers) == (before.workers, before.routers)
    assert cluster.status.controller.epoch == 2


@in_virtual_time
async def test_a_standby_steps_in_while_the_store_hangs_and_no_process_starts_until_it_works(start):
    cluster = await start({"autoscale.attention.standby": 1})
    cluster.store_works.clear()
    cluster.hosts["attention-0"].die()
    await asyncio.sleep(60)
    assert cluster.running(FakeRouter)[0].in_service == {"attention-1"}
    assert "attention-2" not in cluster.hosts
    cluster.store_works.set()
    await cluster.settle()
    assert states(cluster)["attention-2"] == "standby"
    await cluster.stop()


@in_virtual_time
async def test_an_order_that_was_not_saved_is_not_answered_and_goes_to_the_successor(start):
    cluster = await start()
    cluster.store_works.clear()
    answer = asyncio.create_task(cluster.running(FakeRouter)[0].give(ScaleRequest(attention=2)))
    await asyncio.sleep(5)
    assert not answer.done()
    cluster.kill_controller()
    cluster.store_works.set()
    assert await answer == ""
    assert cluster.status.scaling.pools["attention"].wanted == 2


@pytest.mark.parametrize("name", ["attention-0", "expert-0", "router#1"])
@in_virtual_time
async def test_a_successor_keeps_the_others_in_service_while_it_waits_for_a_frozen_process(start, name):
    cluster = await start({"attention.workers": 2, "router.replicas": 2})
    pids = {host.pid for host in cluster.alive.values() if host.name != name}
    cluster.hosts[name].freeze()
    cluster.kill_controller()
    while cluster.hosts[name].is_alive:
        assert all("attention-1" in router.workers for router in cluster.running(FakeRouter))
        assert "expert-1" in cluster.hosts["attention-1"].object.peers
        await asyncio.sleep(0.05)
    await cluster.settle()
    assert pids < {host.pid for host in cluster.alive.values()}
    await cluster.stop()


@in_virtual_time
async def test_a_successor_that_finds_no_process_makes_a_new_secret_and_keeps_the_ports_and_kernels(start):
    cluster = await start()
    old = cluster.running(FakeRouter)[0]
    cluster.kill_controller()
    for host in cluster.alive.values():
        host.die()
    cluster.kernels = "other"
    await cluster.until(lambda: cluster.running(FakeRouter) and "one kernel set" in str(cluster.status.scaling))
    cluster.kernels = "fake"
    await cluster.settle()
    [new] = cluster.running(FakeRouter)
    assert new.addresses == old.addresses
    assert new.settings.secret != old.settings.secret
    await cluster.stop()


@in_virtual_time
async def test_an_attention_worker_that_loads_during_a_move_follows_it_before_it_serves(start):
    cluster = await start()
    cluster.load_s["attention-1"] = 5
    await cluster.scale(attention=2, experts=3)
    await cluster.stop()


@in_virtual_time
async def test_nothing_shrinks_until_a_frozen_worker_is_given_up(start):
    cluster = await start({"attention.workers": 2})
    cluster.hosts["expert-0"].freeze()
    await cluster.until(lambda: "expert-0" in suspects(cluster))
    await cluster.order(ScaleRequest(attention=1))
    while "expert-0" in states(cluster):
        assert set(states(cluster).values()) == {"ready"}
        await asyncio.sleep(0.1)
    await cluster.settle()
    assert cluster.sizes == (1, 2)


@in_virtual_time
async def test_a_worker_whose_streams_never_end_is_killed_after_the_drain_timeout(start):
    cluster = await start({"attention.workers": 2})
    cluster.stream_s = 10_000
    await cluster.order(ScaleRequest(attention=1))
    await asyncio.sleep(29)
    assert states(cluster)["attention-1"] == "draining"
    await cluster.settle()
    assert cluster.sizes == (1, 2)


@in_virtual_time
async def test_workers_that_keep_failing_are_started_ever_more_slowly(start):
    cluster = await start()
    cluster.kernels = "other"
    cluster.hosts["attention-0"].die()
    starts_s = []
    for number in range(1, 6):
        await cluster.until(lambda number=number: f"attention-{number}" in cluster.hosts)
        starts_s.append(now_s())
    assert starts_s[4] - starts_s[3] > 2 * (starts_s[2] - starts_s[1])
    assert "needs one kernel set" in cluster.status.scaling.pools["attention"].last_loss


@in_virtual_time
async def test_nodes_are_requested_beside_another_jobs_request_which_a_successor_puts_back(start):
    cluster = await start({"cpu_workers_per_node": 1})
    await cluster.order(ScaleRequest(attention=3))
    await cluster.until(lambda: len(cluster.node_request) == 2)
    assert cluster.status.scaling.pools["attention"].without_node == 1
    cluster.kill_controller()
    await asyncio.sleep(10)
    assert len(cluster.node_request) == 2
    cluster.nodes.append(Node("new", "new", cpus=8, memory_bytes=4 << 30))
    await cluster.settle()
    await cluster.until(lambda: cluster.node_request == ["another job's"])


@in_virtual_time
async def test_the_workers_and_the_router_of_a_node_that_has_left_move_to_another(start):
    cluster = await start({"router.replicas": 2, "router.host": "0.0.0.0"})
    gone = cluster.nodes.pop()
    for host in cluster.alive.values():
        if host.node == gone:
            host.freeze()
    await cluster.settle()
    assert {host.node for host in cluster.alive.values()} == {NODES[0]}
    await cluster.stop()


@in_virtual_time
async def test_the_autoscaler_follows_the_sum_of_the_routers_until_it_is_paused(start):
    settings = {"autoscale.enabled": True, "autoscale.attention.target_qps": 50, "router.replicas": 2}
    cluster = await start(settings | {"autoscale.down_after_s": 10})
    cluster.qps = 70
    await asyncio.sleep(40)
    await cluster.settle()
    assert cluster.status.scaling.offered_qps == pytest.approx(140, rel=0.05)
    size, _ = cluster.sizes
    assert size >= 3
    await cluster.order(AutoscaleRequest(paused=True, attention_max=1))
    await asyncio.sleep(40)
    assert cluster.sizes == (size, 2)


@pytest.mark.parametrize(
    ("settings", "order", "refusal"),
    [
        ({}, ScaleRequest(), "give a size"),
        ({}, ScaleRequest(attention=2, experts=0), "experts must be from 1 to 1024, not 0"),
        ({"experts.copies": 2}, ScaleRequest(experts=1), "experts must be from 2 (experts.copies)"),
        ({"experts.workers": 0}, ScaleRequest(experts=1), "the experts are colocated"),
        ({}, ScaleRequest(attention=2, groups=0), "groups must be from 1 to 256, not 0"),
        ({}, ScaleRequest(groups=257), "groups must be from 1 to 256, not 257"),
        ({"autoscale.enabled": True}, ScaleRequest(groups=2), "pause it first"),
        ({"autoscale.enabled": True}, AutoscaleRequest(groups_min=2), "groups_min would be 2, which is above its max"),
        ({}, AutoscaleRequest(attention_min=2), "this deployment has no autoscaler"),
        ({"autoscale.enabled": True}, ScaleRequest(attention=2), "pause it first"),
        ({"autoscale.enabled": True}, AutoscaleRequest(attention_min=2, experts_min=9), "above its max of 4"),
    ],
)
@in_virtual_time
async def test_a_bad_order_is_refused_with_its_cause_and_changes_nothing(start, settings, order, refusal):
    cluster = await start(settings)
    assert refusal in await cluster.order(order)
    pool = cluster.status.scaling.pools["attention"]
    assert (pool.wanted, pool.min) == (1, 1)


@in_virtual_time
async def test_a_successor_finishes_a_stop_that_was_ordered(start):
    cluster = await start()
    cluster.stream_s = 20
    await cluster.order(StopRequest())
    await cluster.until(lambda: cluster.running(FakeRouter)[0].is_draining)
    cluster.kill_controller()
    await cluster.until(lambda: cluster.has_ended)
    assert (cluster.alive, cluster.store) == ({}, {})


@in_virtual_time
async def test_a_load_that_makes_no_progress_fails_the_start_with_its_cause(state_with):
    cluster = FakeCluster(state_with(stall_timeout_s=5))
    cluster.load_s["expert-1"] = 10_000
    await cluster.launch()
    await cluster.settle()
    assert str(cluster.failure) == "expert-1 made no progress in loading the weights for 5 s (stall_timeout_s)"
    await cluster.stop()


@pytest.mark.parametrize("is_detached", [False, True], ids=["foreground", "detached"])
@in_virtual_time
async def test_a_stop_at_any_moment_of_the_start_leaves_nothing(state_with, is_detached):
    for after_s in itertools.count(0, 0.05):
        cluster = FakeCluster(state_with(), is_detached)
        await cluster.launch()
        await asyncio.sleep(after_s)
        await cluster.stop(drain=False)
        assert not cluster.failure
        if cluster.started:
            break
