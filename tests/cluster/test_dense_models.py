"""A model without experts, through the layout, the controller and the commands."""

import asyncio
import json
import os
import re
import signal

import pytest

from bench.serving import Serving
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.initial import lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.admin_pb2 import AutoscaleRequest, ScaleRequest
from moesaic.protos.errors import ConfigError, InvalidRequestError
from moesaic.router.client import Client
from moesaic.router.messages.join_replies import join_replies
from moesaic.workers.models.model import open_model
from tests.cluster.controller.fake_cluster import FakeCluster, first_state
from tests.cluster.controller.virtual_time import in_virtual_time
from tests.support.clusters import bits, http_get, start_cluster, wait_for
from tests.support.dense import write_dense
from tests.support.processes import moesaic

OPTIONS = {"max_tokens": 1000, "seed": 1, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_dense(tmp_path_factory.mktemp("dense"))


def workers_of(folder, gpus, *settings):
    layout = lay_out(load_config(None, list(settings)), open_model(folder), [Node("n", "host", 8, 64 << 30, gpus)])
    return [(worker.need.role, worker.settings.device, worker.need.group) for worker in layout.workers]


def test_it_gets_no_expert_workers_and_an_attention_worker_on_each_gpu(dense):
    assert workers_of(dense, 0) == [("attention", "cpu", 0)]
    assert workers_of(dense, 0, "experts.workers=0", "experts.dram=1MiB") == [("attention", "cpu", 0)]
    assert workers_of(dense, 8) == workers_of(dense, 8, "experts.device=cpu") == [("attention", "cuda", 0)] * 8
    assert workers_of(dense, 4, "groups=2") == [("attention", "cuda", group) for group in (0, 0, 1, 1)]


@pytest.mark.parametrize("setting", ["experts.workers=2", "experts.copies=2", "attention.routed_experts=true"])
def test_a_setting_that_needs_experts_is_refused(dense, setting):
    with pytest.raises(ConfigError, match=f"^{setting.replace('=', ' is ')}, but this is a dense model"):
        workers_of(dense, 0, setting)


@in_virtual_time
async def test_the_controller_scales_it_and_refuses_orders_for_experts(dense, tmp_path):
    settings = {"autoscale.enabled": True, "autoscale.attention.target_qps": 50, "autoscale.experts.min": 2}
    cluster = await FakeCluster(first_state(open_model(dense), tmp_path, **settings)).start()
    assert cluster.sizes == (1, 0)
    cluster.qps = 140
    await asyncio.sleep(40)
    await cluster.settle()
    assert cluster.sizes[0] >= 3
    assert not await cluster.order(AutoscaleRequest(paused=True))
    for order in (ScaleRequest(experts=1), AutoscaleRequest(experts_max=2)):
        assert "this is a dense model" in await cluster.order(order)
    await cluster.scale(attention=2, groups=2)
    assert len(cluster.status.workers) == 4
    assert {worker.role for worker in cluster.status.workers} == {"attention"}


def test_a_worker_reports_no_experts_and_a_request_for_them_is_refused(dense):
    with start_cluster(dense) as cluster:
        status = cluster.workers["attention-0"].measure()
        assert (status.experts, dict(status.tiers)) == (0, {})
        with pytest.raises(InvalidRequestError, match="this is a dense one"):
            cluster.client.generate("Hi", return_routed_experts=True)


@pytest.mark.slow
def test_a_stream_keeps_its_bits_when_its_worker_is_killed_and_the_commands_work(dense, tmp_path):
    with Serving(str(dense), settings={"attention.workers": 2}) as serving:
        address = serving.wait_until_ready().address
        with Client(address) as client:
            first = {worker.pid for worker in client.status().workers}
            assert len(first) == 2
            streams = [client.stream([token], **OPTIONS) for token in range(5, 9)]  # so that each worker has some
            beginnings = [next(stream) for stream in streams]
            os.kill(min(first), signal.SIGKILL)
            interrupted = [join_replies([start, *rest]) for start, rest in zip(beginnings, streams, strict=True)]
            wait_for(lambda: [worker.state for worker in client.status().workers] == ["ready"] * 2, 120)
            assert list(map(bits, interrupted)) == [bits(client.generate([token], **OPTIONS)) for token in range(5, 9)]
        metrics = http_get(f"{serving.http_url}/metrics")[1]
        assert float(re.search(r"^moesaic_interruptions_total (\S+)", metrics, re.MULTILINE)[1]) > 0
        assert "\nmoesaic_tier_" not in metrics

        assert ": ready" in moesaic("status", "--address", address).stdout
        [line] = moesaic("scale", "--experts", 2, "--address", address).stderr.splitlines()
        assert "this is a dense model" in line
        request = {
            "custom_id": "a",
            "method": "POST",
            "url": "/v1/completions",
            "body": {"prompt": "Hi", "max_tokens": 2},
        }
        (tmp_path / "in.jsonl").write_text(json.dumps(request))
        assert not moesaic("batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--address", address).returncode
        assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["status_code"] == 200
