"""The controller with an encoder pool, on a simulated cluster and in virtual time."""

import asyncio
import pickle

import pytest
import yaml

from moesaic.cluster.controller.state.deployment import Deployment
from moesaic.cluster.controller.state.groups import Group
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.admin_pb2 import AutoscaleRequest, ScaleRequest
from moesaic.workers.models.model import open_model
from tests.cluster.controller.fake_cluster import FakeCluster, first_state
from tests.cluster.controller.fake_processes import FakeAttentionWorker
from tests.cluster.controller.virtual_time import in_virtual_time
from tests.support.images import vision_model

NODES = [Node(f"node-{number}", f"host-{number}", cpus=8 + number, memory_bytes=16 << 30) for number in range(2)]


@pytest.fixture
def start_with_images(tmp_path):
    model = open_model(vision_model())
    return lambda settings=None: FakeCluster(first_state(model, tmp_path, NODES, **settings or {})).start()


def encoders(cluster):
    return [worker.id for worker in cluster.status.workers if worker.role == "encoder"]


def told(cluster):
    return sorted(sorted(own.encoders) for own in cluster.running(FakeAttentionWorker))


@in_virtual_time
async def test_it_is_resized_replaced_and_inherited_like_any_pool(start_with_images):
    cluster = await start_with_images({"prefill.workers": 1})
    await cluster.scale(encoder=3)
    assert yaml.safe_load(cluster.listening[0].config_yaml)["encoder"]["workers"] == 3
    assert len({own.threads for own in cluster.status.workers if own.role == "encoder"}) == 1
    cluster.hosts["encoder-0"].die()
    cluster.kill_controller()
    await cluster.settle()
    await cluster.until(lambda: told(cluster) == [["encoder-1", "encoder-2", "encoder-3"]] * 2)
    assert "from 1" in await cluster.order(ScaleRequest(encoder=0))
    await cluster.scale(encoder=1, groups=2)
    await cluster.until(lambda: told(cluster) == [["encoder-1"]] * 2 + [["encoder-4"]] * 2)
    cluster.kernels = "other"
    cluster.hosts["encoder-4"].die()
    await cluster.until(lambda: "one kernel set" in cluster.status.scaling.pools["encoder"].last_loss)
    assert told(cluster) == [["encoder-1"]] * 4
    await cluster.scale(groups=1)
    assert encoders(cluster) == ["encoder-1"]
    await cluster.stop()


@in_virtual_time
async def test_it_follows_its_busy_time_and_leaves_the_other_pools_alone(start_with_images):
    cluster = await start_with_images({"autoscale.enabled": True, "autoscale.down_after_s": 20})
    others = cluster.sizes
    for busy_encoders, workers in ((0.5, 1), (2, 3), (50, 4), (0, 1)):
        cluster.busy_encoders = busy_encoders
        await asyncio.sleep(60)
        await cluster.settle()
        assert (len(encoders(cluster)), cluster.sizes) == (workers, others)
    assert await cluster.order(AutoscaleRequest(encoder_min=2)) == ""
    await cluster.until(lambda: len(encoders(cluster)) == 2)


@in_virtual_time
async def test_a_rollout_adds_it_keeps_its_size_and_drops_it(start, tiny):
    cluster = await start()
    assert "no encoder pool: its family has no vision tower" in await cluster.order(ScaleRequest(encoder=1))
    cluster.nodes = [*cluster.nodes, Node("node-2", "host-2", cpus=8, memory_bytes=16 << 30)]
    await cluster.until(lambda: len(cluster.status.nodes) == 3)
    for _ in range(2):  # the second time, it already is that
        assert (await cluster.deploy(vision_model(), name="tiny")).state == "done"
        assert encoders(cluster) == ["encoder-0@2"]
    await cluster.scale(encoder=2)
    await cluster.deploy(vision_model(), settings="encoder: {max_image_tokens: 64}")
    assert encoders(cluster) == ["encoder-0@4", "encoder-1@4"]
    await cluster.scale(encoder=3)
    assert (await cluster.deploy(tiny, name="tiny")).state == "done"
    assert not encoders(cluster)
    await cluster.stop()


@in_virtual_time
async def test_a_state_that_was_saved_without_encoder_pools_is_taken_over(state_with, monkeypatch):
    state = pickle.loads(state_with())
    with monkeypatch.context() as patch:
        for kind in (Deployment, Group):
            patch.setattr(kind, "__reduce__", lambda own, now=kind.__reduce__: (type(own), now(own)[1][:-1]))
        saved = pickle.dumps(state)
    assert b"encoder" in state_with()
    cluster = await FakeCluster(saved).start()
    await cluster.scale(groups=2)
    assert "encoder" not in cluster.status.scaling.pools
    await cluster.stop()
