"""Deployments come, share a name, replace each other and go, on the simulated cluster."""

import asyncio
import random
import shutil
from dataclasses import replace

import pytest

from moesaic.cluster.cli.reports.status_text import describe_status
from moesaic.cluster.controller.processes.waits import now_s
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.admin_pb2 import AutoscaleRequest, DeployRequest, ScaleRequest, UndeployRequest
from tests.cluster.controller.fake_cluster import FakeCluster
from tests.cluster.controller.fake_processes import FakeAttentionWorker, FakeRouter
from tests.cluster.controller.virtual_time import in_virtual_time
from tests.support.checkpoints import edit_json


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("tuned") / "model")
    edit_json(folder / "config.json", rms_norm_eps=1e-3)
    return folder


def shares(cluster):
    return {own.id: round(own.share, 6) for own in cluster.status.deployments}


def pids(cluster):
    return {own.id: own.pid for own in cluster.status.workers}


async def undeploy(cluster, deployment):
    assert await cluster.order(UndeployRequest(deployment=deployment)) == ""
    await cluster.settle()


def with_gpus(count):
    return (Node("node", "host", cpus=8, memory_bytes=64 << 30, gpus=count),)


@in_virtual_time
async def test_a_share_is_given_raised_and_promoted_on_the_same_workers(start, tuned):
    cluster = await start({"router.replicas": 2})
    await cluster.deploy(tuned, name="tiny", share=0.1)
    assert shares(cluster) == {"tiny@1": 0.9, "tiny@2": 0.1}
    before = pids(cluster)
    assert (await cluster.deploy(tuned, share=0.6)).deployment == "tiny@2"
    assert (list(shares(cluster).items()), pids(cluster)) == ([("tiny@2", 0.6), ("tiny@1", 0.4)], before)
    await cluster.deploy(tuned)
    assert shares(cluster) == {"tiny@2": 1}
    assert pids(cluster) == {name: pid for name, pid in before.items() if name.endswith("@2")}
    await cluster.stop()


@in_virtual_time
async def test_undeploying_gives_the_share_back_in_proportion(start, tuned):
    cluster = await start({"experts.workers": 0})
    await cluster.deploy(tuned, name="tiny", share=0.25)
    await cluster.deploy(tuned, share=0.2, settings="attention.max_running: 3")
    assert shares(cluster) == {"tiny@1": 0.6, "tiny@2": 0.2, "tiny@3": 0.2}
    assert "give one of tiny@1" in await cluster.order(UndeployRequest(deployment="tiny"))
    await undeploy(cluster, "tiny@3")
    assert shares(cluster) == {"tiny@1": 0.75, "tiny@2": 0.25}
    await cluster.stop()


@in_virtual_time
async def test_a_replacement_keeps_the_settings_the_sizes_and_the_default_name(start, tuned):
    cluster = await start({"experts.copies": 2})
    await cluster.deploy(tuned, name="other")
    await cluster.scale(attention=2)
    for number, options in enumerate(("attention.max_running: 3", "attention.max_running: 4"), 3):
        await cluster.deploy(tuned, name="tiny", settings=options)
        assert list(shares(cluster)) == [f"tiny@{number}", "other@2"]
        new = [own for own in cluster.running(FakeAttentionWorker) if own.host.deployment == number]
        assert [len(own.placement.holders[0][0]) for own in new] == [2, 2]
    assert await cluster.order(ScaleRequest(deployment="other", experts=3)) == ""
    await cluster.settle()
    assert cluster.sizes == (3, 5)
    await undeploy(cluster, "tiny")
    assert "other@2 is the last deployment" in await cluster.order(UndeployRequest(deployment="other"))
    await cluster.stop()


@in_virtual_time
async def test_the_old_weights_stay_for_as_long_as_their_streams_last(start, tiny, tuned):
    cluster = await start({"drain_timeout_s": 1})
    await cluster.deploy(tiny, settings="attention.max_running: 3")
    cluster.stream_s = 100
    await cluster.order(DeployRequest(model=str(tuned), name="tiny", rollout_id="new"))
    await cluster.until(lambda: shares(cluster).get("tiny@3") == 1)
    cluster.hosts["attention-0@2"].die()
    await asyncio.sleep(60)
    assert [own.state for own in cluster.status.workers if own.id == "attention-1@2"] == ["ready"]
    cluster.stream_s = 1
    assert (await cluster.deploy(tiny)).deployment == "tiny@2"  # which is taken back
    assert shares(cluster) == {"tiny@2": 1}
    await cluster.stop()


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ({"model": "/no/such/folder"}, "/no/such/folder"),
        ({"settings": "max_model_len: 99999999"}, "max_model_len is 99999999"),
        ({"settings": "attention.kv_cache: 1TiB"}, "not enough memory"),
    ],
)
@in_virtual_time
async def test_a_deployment_that_cannot_start_changes_nothing(start, tuned, order, cause):
    cluster = await start()
    before = pids(cluster)
    rollout = await cluster.deploy(**{"model": tuned, "name": "tiny"} | order)
    assert (rollout.state, shares(cluster), pids(cluster)) == ("failed", {"tiny@1": 1}, before)
    assert cause in rollout.detail
    assert "tiny@2 was not deployed: " in describe_status(cluster.status)
    await cluster.stop()


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ({"share": 10}, "share must be above 0 and at most 1"),
        ({"share": float("nan")}, "share must be above 0"),
        ({"name": "tyny", "share": 0.5}, "nothing is served as 'tyny'"),
        ({"name": "a\nb"}, "printable"),
        ({"model": " "}, "give the model"),
        ({"settings": "router.http_port: 1"}, "router.http_port belongs to the whole cluster"),
        ({"settings": "atention.workers: 1"}, "attention.workers"),
        ({"settings": "[1]"}, "key: value"),
        ({"settings": "[" * 5000}, "RecursionError"),
    ],
)
@in_virtual_time
async def test_a_bad_order_is_refused(start, tuned, order, cause):
    cluster = await start()
    assert cause in await cluster.order(DeployRequest(**{"model": str(tuned), "name": "tiny"} | order))
    assert not cluster.status.rollouts


@in_virtual_time
async def test_a_rollout_excludes_another_and_can_be_cancelled(start, tuned):
    cluster = await start()
    cluster.load_s["expert-0@2"] = 100
    order = DeployRequest(model=str(tuned), name="tiny", rollout_id="first")
    assert [await cluster.order(order), await cluster.order(order)] == ["", ""]
    assert "tiny@2 is still being deployed" in await cluster.order(DeployRequest(model="x", rollout_id="second"))
    await asyncio.sleep(5)
    await undeploy(cluster, "tiny@2")
    assert (shares(cluster), cluster.sizes, now_s() < 100) == ({"tiny@1": 1}, (1, 2), True)
    await cluster.stop()


@in_virtual_time
async def test_a_config_lists_several_and_a_new_router_gets_them_all(state_with, tuned):
    listed = f"[{{model: {tuned}, name: tiny, share: 0.25}}, {{model: {tuned}, name: small, experts.workers: 0}}]"
    cluster = await FakeCluster(state_with(deployments=listed, **{"router.fallback.model": "small"})).start()
    assert "small@3 is the fallback" in await cluster.order(UndeployRequest(deployment="small"))
    expected = {"tiny@1": 0.75, "tiny@2": 0.25, "small@3": 1}
    assert (shares(cluster), cluster.sizes) == (expected, (3, 4))
    cluster.running(FakeRouter)[0].host.die()
    cluster.kill_controller()
    await cluster.settle()
    assert cluster.running(FakeRouter)[0].shares == expected
    await cluster.stop()


@pytest.mark.parametrize(
    ("gpus", "settings", "sizes"), [(8, {}, (2, 6)), (4, {"experts.workers": 0}, (4, 0)), (8, {"groups": 2}, (2, 6))]
)
@in_virtual_time
async def test_without_room_for_both_it_takes_over_worker_by_worker(state_with, tuned, gpus, settings, sizes):
    cluster = await FakeCluster(state_with(nodes=with_gpus(gpus), **settings)).start()
    await cluster.order(DeployRequest(model=str(tuned), name="tiny", rollout_id="new"))
    seen = []

    def has_ended():
        assert len([host for host in cluster.alive.values() if host.group is not None]) <= gpus
        seen.append(shares(cluster).get("tiny@2", 0))
        return "tiny@1" not in shares(cluster)

    await cluster.until(has_ended)
    await cluster.settle()
    assert (cluster.sizes, seen[-1], cluster.node_request) == (sizes, 1, ["another job's"])
    assert any(0 < share < 1 for share in seen)
    await cluster.stop()


@pytest.mark.parametrize("victim", ["attention-0@2", "expert-2@2"])
@in_virtual_time
async def test_a_takeover_that_fails_gives_the_workers_back(state_with, tuned, victim):
    cluster = await FakeCluster(state_with(nodes=with_gpus(8))).start()
    cluster.load_s[victim] = 50
    await cluster.order(DeployRequest(model=str(tuned), name="tiny", rollout_id="new"))
    await cluster.until(lambda: victim in cluster.hosts)
    assert "is being resized by a rollout" in await cluster.order(ScaleRequest(attention=1))
    cluster.hosts[victim].die()
    await cluster.settle()
    assert (cluster.status.rollouts[0].state, shares(cluster), cluster.sizes) == ("failed", {"tiny@1": 1}, (2, 6))
    await cluster.stop()


@in_virtual_time
async def test_going_back_after_a_takeover_restores_the_full_size(state_with, tiny, tuned):
    cluster = await FakeCluster(state_with(nodes=with_gpus(8))).start()
    await cluster.deploy(tiny, settings="attention.max_running: 3")
    await cluster.order(DeployRequest(model=str(tuned), name="tiny", rollout_id="new"))
    await cluster.until(lambda: cluster.status.rollouts[-1].state == "done")
    assert "tiny@2" in shares(cluster)
    assert (await cluster.deploy(tiny)).state == "done"
    assert cluster.sizes == (2, 6)
    await cluster.stop()


@in_virtual_time
async def test_a_replacement_keeps_what_operators_have_told_the_autoscaler(start, tuned):
    cluster = await start({"autoscale.enabled": True, "autoscale.attention.max": 2})
    assert await cluster.order(AutoscaleRequest(attention_max=3, paused=True)) == ""
    await cluster.scale(attention=3, experts=3)
    assert (await cluster.deploy(tuned, name="tiny")).state == "done"
    scaling = cluster.status.scaling
    kept = scaling.autoscaler, scaling.pools["attention"].max, scaling.pools["expert"].min
    assert (cluster.sizes, kept) == ((3, 3), ("paused", 3, 2))
    await cluster.stop()


@in_virtual_time
async def test_a_router_that_cannot_load_one_deployment_serves_the_others(start, tuned):
    cluster = await start()
    await cluster.deploy(tuned, name="other")
    cluster.unreadable = {"other@2"}
    cluster.running(FakeRouter)[0].host.die()
    await asyncio.sleep(60)
    [router] = cluster.running(FakeRouter)
    assert (router.host.name, router.deployments) == ("router#2", {"tiny@1"})
    cluster.unreadable = set()
    await cluster.settle()
    await cluster.stop()


@in_virtual_time
async def test_one_gpu_has_no_room_for_two(state_with, tuned):
    cluster = await FakeCluster(state_with(nodes=with_gpus(1))).start()
    before = pids(cluster)
    assert "no GPU is left for its attention worker" in (await cluster.deploy(tuned, name="tiny")).detail
    assert "not enough GPUs" in (await cluster.deploy(tuned, name="other")).detail
    assert pids(cluster) == before
    await cluster.stop()


@pytest.mark.parametrize("experts", [0, 1])
@in_virtual_time
async def test_a_worker_that_started_with_little_memory_is_replaced_once_there_is_more(state_with, tuned, experts):
    settings = {"experts.workers": experts, "attention.kv_cache": "auto", "attention.max_running": 1 << 20}
    node = Node("node", "host", cpus=8, memory_bytes=8 << 30)
    cluster = await FakeCluster(state_with(nodes=(node,), **settings)).start()
    state = cluster._controller._state
    need = sum(worker.layout.need.memory_bytes for worker in state.workers)
    full_kv_bytes = state.default_deployment.layout.attention.kv_cache_bytes
    # Another program has taken so much that a second worker fits only with an eighth of that cache.
    cluster.nodes = state.nodes = [replace(node, memory_bytes=2 * need - full_kv_bytes * 7 // 8)]
    await cluster.deploy(tuned, name="tiny")
    await cluster.until(lambda: "attention-0@2" not in cluster.alive)
    await cluster.settle()
    small, full = (cluster.hosts[f"attention-{number}@2"].object.attention.kv_cache_bytes for number in (0, 1))
    assert cluster.hosts["attention-1@2"].object.settings.threads == node.cpus
    assert (small < full, shares(cluster)) == (True, {"tiny@2": 1})
    await cluster.stop()


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 20))])
@in_virtual_time
async def test_any_mix_of_orders_and_deaths_settles(state_with, tiny, tuned, seed):
    rng = random.Random(seed)
    cluster = await FakeCluster(state_with(nodes=with_gpus(6), **{"router.replicas": 2})).start()
    cluster.record()  # after which a router may miss a worker, as it does under scripted faults
    for number in range(12):
        model, name = str(rng.choice([tiny, tuned])), rng.choice(["tiny", "tiny", "other"])
        settings = rng.choice(["", "{attention.workers: 1, experts.workers: 1}", "{attention.workers: 2}"])
        share = rng.choice([None, None, 0.3])
        orders = [DeployRequest(model=model, name=name, share=share, settings=settings, rollout_id=str(number))] * 3
        await cluster.order(rng.choice([*orders, UndeployRequest(deployment=rng.choice(list(shares(cluster)) or "x"))]))
        await asyncio.sleep(rng.uniform(0, 8))
        if rng.random() < 0.2:
            cluster.kill_controller()
        elif rng.random() < 0.3:
            rng.choice(list(cluster.alive.values())).die()
        await asyncio.sleep(rng.uniform(1, 8))
        await cluster.until(lambda: cluster.running(FakeRouter))
    await cluster.settle()
    await cluster.stop()
