"""The controller while Ray's head is away, and on a head that has come back. The cluster is simulated."""

import asyncio
from dataclasses import replace

import pytest

from moesaic.protos.errors import UnavailableError
from tests.cluster.controller.fake_cluster import NODES
from tests.cluster.controller.fake_processes import FakeRouter
from tests.cluster.controller.fake_runtime import RUNTIME
from tests.cluster.controller.virtual_time import in_virtual_time

OUTAGE_S = 1000  # longer than all of the controller's timeouts
SETTINGS = {"attention.workers": 2, "router.replicas": 2, "router.host": "0.0.0.0", "cpu_workers_per_node": 1}


class Outage:
    """While it lasts, calls to the runtime hang or fail, and calls to running processes work."""

    def __init__(self, cluster, calls):
        self._over = asyncio.Event()
        take_step = cluster.take_step

        async def take_step_unless_away(runtime, target, call):
            if target == RUNTIME and not self._over.is_set():
                if calls == "fail":
                    raise UnavailableError("Ray's head has failed")
                await self._over.wait()
            await take_step(runtime, target, call)

        cluster.take_step = take_step_unless_away

    async def run(self):
        await asyncio.sleep(OUTAGE_S)

    def end(self):
        self._over.set()


@pytest.mark.parametrize("is_detached", [True, False], ids=["detached", "foreground"])
@pytest.mark.parametrize("calls", ["hang", "fail"])
@in_virtual_time
async def test_nothing_is_changed_while_ray_does_not_answer(start, calls, is_detached):
    cluster = await start(SETTINGS, is_detached=is_detached)
    before = cluster.status
    outage = Outage(cluster, calls)
    await outage.run()
    assert cluster.hosts == cluster.alive
    outage.end()
    await asyncio.sleep(30)
    after = cluster.status
    assert (after.workers, after.routers, after.controller) == (before.workers, before.routers, before.controller)
    await cluster.stop()


@pytest.mark.parametrize("calls", ["hang", "fail"])
@in_virtual_time
async def test_a_worker_that_dies_meanwhile_leaves_service_at_once_and_is_replaced_afterwards(start, calls):
    cluster = await start(SETTINGS)
    outage = Outage(cluster, calls)
    cluster.hosts["attention-0"].die()
    await outage.run()
    assert [router.in_service for router in cluster.running(FakeRouter)] == [{"attention-1"}] * 2
    assert "attention-2" not in cluster.hosts
    outage.end()
    await cluster.settle()
    assert (cluster.status.controller.epoch, cluster.status.scaling.pools["attention"].lost) == (1, 1)
    await cluster.stop()


@in_virtual_time
async def test_a_worker_that_ray_cannot_start_meanwhile_is_not_given_up(start):
    cluster = await start(SETTINGS, is_detached=False)
    outage = Outage(cluster, "hang")
    cluster.hosts["attention-0"].die()
    await outage.run()
    outage.end()
    await cluster.settle()
    assert cluster.status.scaling.pools["attention"].lost == 1
    await cluster.stop()


@in_virtual_time
async def test_a_controller_on_a_new_head_adopts_the_other_nodes_processes_and_starts_the_heads_there(start):
    cluster = await start(SETTINGS)
    old_head = NODES[0]
    cluster.nodes[0] = new_head = replace(old_head, id="the same machine, booted again")
    on_head = [host for host in cluster.alive.values() if host.node == old_head]
    others = [host for host in cluster.alive.values() if host not in on_head]
    cluster.kill_controller()
    for host in on_head:
        host.die()
    await cluster.settle()
    assert all(host.is_alive for host in others)
    started = [host for host in cluster.hosts.values() if host not in on_head + others]
    assert [host.node for host in started] == [new_head] * len(on_head)
    assert cluster.status.controller.epoch == 2

    others[-1].die()
    await cluster.settle()
    await cluster.stop()
