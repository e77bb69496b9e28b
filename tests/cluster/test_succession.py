"""A detached cluster whose model has as large a description as a real one, and what its next controller inherits."""

import os
import pickle
import signal

import pytest

from moesaic.router.client import Client
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import write_granite
from tests.support.clusters import bits, wait_for
from tests.support.detached import detached

SETTINGS = ["router={grpc_port: 0, http_port: 0}", "attention.kv_cache=64MiB", "experts.workers=0"]
OPTIONS = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 2}
RAYS_INLINE_BYTES = 100 << 10  # a larger value goes through its object store


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = write_granite(tmp_path_factory.mktemp("wide"), num_hidden_layers=24, num_local_experts=32)
    assert len(pickle.dumps(open_model(folder))) > RAYS_INLINE_BYTES
    with detached(folder, SETTINGS) as cluster, Client(cluster.address) as cluster.client:
        yield cluster


def replace_controller(cluster):
    before = cluster.client.status().controller
    os.kill(before.pid, signal.SIGKILL)
    wait_for(lambda: cluster.client.status().controller.epoch > before.epoch, 100)


def test_the_controller_of_a_model_of_real_size_is_replaced(cluster):
    expected = bits(cluster.client.generate("hello", **OPTIONS))
    replace_controller(cluster)
    assert bits(cluster.client.generate("hello", **OPTIONS)) == expected
    assert "constructor arguments" not in cluster.log.read_text()
