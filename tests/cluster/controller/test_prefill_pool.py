"""The controller with a prefill pool, on a simulated cluster and in virtual time."""

import asyncio

import pytest
import yaml

from moesaic.protos.admin_pb2 import AutoscaleRequest, ScaleRequest
from tests.cluster.controller.virtual_time import in_virtual_time

POOL = {"prefill.workers": 1}


def prefill_ids(cluster):
    return [worker.id for worker in cluster.status.workers if worker.role == "prefill"]


@pytest.mark.parametrize("experts", [0, 2])
@in_virtual_time
async def test_it_is_resized_replaced_and_inherited_like_any_pool(start, experts):
    cluster = await start(POOL | {"experts.workers": experts})
    await cluster.scale(prefill=2, **{"experts": 3} if experts else {})
    assert yaml.safe_load(cluster.listening[0].config_yaml)["prefill"]["workers"] == 2
    cluster.hosts["prefill-0"].die()
    cluster.kill_controller()
    await cluster.settle()
    assert prefill_ids(cluster) == ["prefill-1", "prefill-2"]
    await cluster.scale(prefill=0)
    await cluster.scale(prefill=1, groups=2)
    assert len(prefill_ids(cluster)) == 2
    await cluster.scale(groups=1)
    assert len(prefill_ids(cluster)) == 1
    await cluster.stop()


@in_virtual_time
async def test_it_follows_the_prompt_tokens_and_leaves_the_other_pools_alone(start):
    cluster = await start(POOL | {"autoscale.enabled": True, "autoscale.down_after_s": 20})
    others = cluster.sizes[1], cluster.status.scaling.pools["attention"].wanted
    for tokens_per_s, workers in ((700, 1), (2000, 3), (50_000, 4), (0, 1)):
        cluster.prompt_tokens_per_s = tokens_per_s
        await asyncio.sleep(90)
        await cluster.settle()
        assert len(prefill_ids(cluster)) == workers
    assert (cluster.sizes[1], cluster.status.scaling.pools["attention"].wanted) == others
    assert any("a worker computes 1,000" in own.reason for own in cluster.status.scaling.decisions)
    assert "from 1" in await cluster.order(AutoscaleRequest(prefill_min=0))
    assert await cluster.order(AutoscaleRequest(prefill_min=2)) == ""
    await cluster.until(lambda: len(prefill_ids(cluster)) == 2)


@in_virtual_time
async def test_a_deployment_without_one_says_so_and_a_new_deployment_can_add_and_drop_it(start, tiny):
    cluster = await start()
    assert "prefill" not in cluster.status.scaling.pools
    for order in (ScaleRequest(prefill=1), AutoscaleRequest(prefill_max=2)):
        assert "has no prefill pool" in await cluster.order(order)
    assert (await cluster.deploy(tiny, settings="prefill: {workers: 1}")).state == "done"
    assert prefill_ids(cluster) == ["prefill-0@2"]
    await cluster.deploy(tiny, settings="prefill: {workers: 1}")  # which it already is
    assert prefill_ids(cluster) == ["prefill-0@2"]
    await cluster.scale(prefill=2)
    await cluster.deploy(tiny, settings="attention: {split: 2}")
    assert prefill_ids(cluster) == ["prefill-0@4", "prefill-1@4"]
    await cluster.deploy(tiny, settings="prefill: {workers: 0}")
    assert not prefill_ids(cluster)
    await cluster.stop()


@in_virtual_time
async def test_a_prefill_worker_with_other_kernels_than_the_attention_workers_is_refused(start):
    cluster = await start(POOL)
    await cluster.scale(prefill=0)
    cluster.kernels = "other"
    await cluster.order(ScaleRequest(prefill=1))
    await cluster.until(lambda: "one kernel set" in cluster.status.scaling.pools["prefill"].last_loss)
