"""The controller with several groups, on a simulated cluster and in virtual time."""

import asyncio

import pytest

from moesaic.cluster.cli.reports.status_text import describe_status, describe_unsettled
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.admin_pb2 import AutoscaleRequest, ScaleRequest
from tests.cluster.controller.fake_processes import FakeRouter
from tests.cluster.controller.virtual_time import in_virtual_time

AUTOSCALED = {
    "autoscale.enabled": True,
    "autoscale.down_after_s": 10,
    "autoscale.attention": "{max: 2, target_qps: 50}",
    "autoscale.experts.max": 2,
    "autoscale.groups.max": 3,
}


def gpu_nodes(count):
    return tuple(Node(f"gpus-{number}", f"host-{number}", 8, 64 << 30, gpus=3) for number in range(count))


def groups(cluster):
    return {group.number: group.state for group in cluster.status.groups.members}


def in_service(cluster):
    return {cluster.hosts[name].group for name in cluster.running(FakeRouter)[0].in_service}


def hosts(cluster, group, role=""):
    return [host for host in cluster.alive.values() if host.group == group and host.name.startswith(role)]


def decisions(cluster):
    return [(own.role, own.after) for own in cluster.status.scaling.decisions]


@in_virtual_time
async def test_the_status_mentions_groups_only_once_there_have_been_several(start):
    cluster = await start()
    assert "group" not in str(cluster.status) + describe_status(cluster.status).lower()
    await cluster.order(ScaleRequest(groups=2))
    assert "Group 1 is starting." in describe_unsettled(cluster.status)
    await cluster.settle()
    assert not describe_unsettled(cluster.status)
    assert "Groups 0, 1 are ready." in describe_status(cluster.status)
    assert [worker.id for worker in cluster.status.workers if worker.group] == ["attention-1", "expert-2", "expert-3"]


@pytest.mark.parametrize("experts", [0, 2])
@in_virtual_time
async def test_sizes_apply_to_every_group_and_numbers_are_not_used_again(start, experts):
    cluster = await start({"groups": 2, "experts.workers": experts})
    await cluster.scale(attention=2, groups=1)
    await cluster.scale(groups=2)
    assert (groups(cluster), cluster.sizes) == ({0: "ready", 2: "ready"}, (4, 2 * experts))
    await cluster.stop()


@pytest.mark.parametrize("role", ["", "expert"], ids=["all its workers", "its experts"])
@in_virtual_time
async def test_a_group_that_has_lost_its_experts_gets_no_requests_until_it_has_them_all_again(start, role):
    cluster = await start({"groups": 2})
    await asyncio.sleep(15)
    others = hosts(cluster, 0)
    placement = others[0].object.placement
    cluster.load_s["expert-5"] = 20
    for host in hosts(cluster, 1, role):
        host.die()
    for _ in range(19):
        await asyncio.sleep(1)
        assert (groups(cluster), in_service(cluster)) == ({0: "ready", 1: "starting"}, {0})
    await cluster.settle()
    assert in_service(cluster) == {0, 1}
    assert (hosts(cluster, 0), others[0].object.placement) == (others, placement)
    await cluster.stop()


@in_virtual_time
async def test_while_no_group_is_whole_each_serves_as_soon_as_it_has_one_expert_worker(start):
    cluster = await start({"groups": 2})
    await asyncio.sleep(15)
    cluster.load_s |= {"expert-5": 100, "expert-7": 100}
    for host in hosts(cluster, 0, "expert") + hosts(cluster, 1, "expert"):
        host.die()
    await asyncio.sleep(10)
    assert in_service(cluster) == {0, 1}
    assert all(cluster.hosts[name].object.links for name in ("attention-0", "attention-1"))


@in_virtual_time
async def test_a_group_that_cannot_serve_is_the_one_that_is_removed(start):
    cluster = await start({"groups": 2})
    cluster.kernels = "other"
    for host in hosts(cluster, 0):
        host.die()
    await cluster.until(lambda: "one kernel set" in cluster.status.scaling.pools["expert"].last_loss)
    await cluster.scale(groups=1)
    assert groups(cluster) == {1: "ready"}
    await cluster.stop()


@in_virtual_time
async def test_a_new_group_with_other_kernels_is_refused_and_gets_no_requests(start):
    cluster = await start()
    cluster.kernels = "other"
    await cluster.order(ScaleRequest(groups=2))
    await asyncio.sleep(60)
    assert (groups(cluster), in_service(cluster)) == ({0: "ready", 1: "starting"}, {0})
    assert "needs one kernel set" in describe_unsettled(cluster.status)


@pytest.mark.parametrize("cause", ["an order", "a loss"])
@in_virtual_time
async def test_a_group_that_drains_is_taken_back_when_it_is_needed(start, cause):
    cluster = await start({"groups": 2})
    cluster.stream_s = 25
    kept = hosts(cluster, 1)
    await cluster.order(ScaleRequest(groups=1))
    await asyncio.sleep(10)
    assert (groups(cluster), in_service(cluster)) == ({0: "ready", 1: "draining"}, {0})
    cluster.kill_controller()
    if cause == "an order":
        await cluster.order(ScaleRequest(groups=2))
    else:
        for host in hosts(cluster, 0):
            host.die()
    await cluster.settle()
    assert 1 in in_service(cluster)
    assert hosts(cluster, 1) == kept
    await cluster.stop()


@in_virtual_time
async def test_no_group_is_removed_while_one_that_stays_has_a_suspect(start):
    cluster = await start({"groups": 2})
    cluster.hosts["expert-0"].freeze()
    await asyncio.sleep(5)
    await cluster.order(ScaleRequest(groups=1))
    while "expert-0" in [worker.id for worker in cluster.status.workers]:
        assert groups(cluster) == {0: "ready", 1: "ready"}
        await asyncio.sleep(0.1)
    await cluster.settle()
    assert groups(cluster) == {0: "ready"}


@in_virtual_time
async def test_a_new_group_asks_for_nodes_and_leaves_a_lost_workers_gpu_to_its_replacement(start):
    cluster = await start({"nodes": gpu_nodes(2), "groups": 2})
    await cluster.order(ScaleRequest(groups=3))
    await cluster.until(lambda: len(cluster.node_request) == 1 + 3)
    cluster.hosts["expert-3"].die()  # so soon after its start that the replacement waits
    await asyncio.sleep(5)
    assert [len(hosts(cluster, group)) for group in range(3)] == [3, 3, 0]
    cluster.nodes.append(gpu_nodes(3)[-1])
    await cluster.settle()
    assert [{host.node for host in hosts(cluster, group)} for group in range(3)] == [{own} for own in cluster.nodes]


@in_virtual_time
async def test_the_autoscaler_fills_the_pool_before_it_adds_a_group_and_goes_back_the_same_way(start):
    cluster = await start(AUTOSCALED)
    for qps in (75, 140, 60, 10):
        cluster.qps = qps
        await asyncio.sleep(30)
    assert decisions(cluster) == [("attention", 2), ("groups", 2), ("groups", 1), ("attention", 1)]
    await cluster.order(AutoscaleRequest(groups_min=2))
    await asyncio.sleep(1)
    await cluster.settle()
    assert cluster.sizes == (2, 4)
    await cluster.stop()


@in_virtual_time
async def test_busy_experts_at_their_maximum_bring_a_group_and_keep_it(start):
    cluster = await start(AUTOSCALED)
    cluster.busy_workers = 2
    await asyncio.sleep(60)
    assert decisions(cluster) == [("groups", 2)]
    cluster.busy_workers = 0.5
    await asyncio.sleep(30)
    assert decisions(cluster) == [("groups", 2), ("groups", 1)]


@in_virtual_time
async def test_the_autoscaler_gives_up_a_group_that_found_no_node_once_the_load_has_fallen(start):
    cluster = await start(AUTOSCALED | {"nodes": gpu_nodes(1), "autoscale.attention": "{max: 1, target_qps: 50}"})
    cluster.qps = 80
    await cluster.until(lambda: len(cluster.node_request) > 1)
    cluster.qps = 10
    await asyncio.sleep(30)
    assert (groups(cluster), cluster.node_request) == ({0: "ready"}, ["another job's"])


@pytest.mark.slow
@in_virtual_time
async def test_the_routers_of_a_large_cluster_share_out_the_groups_and_keep_a_worker_until_it_is_empty(start):
    settings = {"groups": 6, "attention.workers": 20, "experts.workers": 0, "router.replicas": 16}
    cluster = await start(settings | {"nodes": (Node("large", "large", 8, 1 << 40),)})

    def shares():
        return [{cluster.hosts[name].group for name in own.workers} for own in cluster.running(FakeRouter)]

    await asyncio.sleep(2)
    assert {len(share) for share in shares()} == {3}
    cluster.stream_s = 5
    await cluster.order(ScaleRequest(groups=5))
    cluster.kill_controller()
    for _ in range(8):
        await asyncio.sleep(0.5)
        for router in cluster.running(FakeRouter):
            assert all(name in router.workers for name in router.busy_until_s if router.open_jobs(name))
    await cluster.settle()
    await asyncio.sleep(10)
    assert ({len(share) for share in shares()}, set().union(*shares())) == ({3}, set(range(5)))
    await cluster.stop()
