"""A chaos run is only worth something if its checks can fail."""

import pytest

from bench.chaos.bad_requests import BadRequest, BadRequests
from bench.harness.checked_streams import Outages, Streams
from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.router.client import Client
from tests.support.clusters import Cluster, wait_for
from tests.support.scripted import MODEL, SECRET, VOCAB_SIZE, ScriptedCluster
from tests.support.tokenizers import byte_level, write_tokenizer


@pytest.fixture
def cluster(tmp_path):
    with ScriptedCluster(write_tokenizer(tmp_path, byte_level())) as cluster:
        yield cluster


@pytest.mark.parametrize("cancel_share", [0, 1])
def test_a_changed_stream_is_a_fault_even_if_it_is_cancelled(cluster, cancel_share):
    streams = Streams(cluster.client, [([5], {"max_tokens": 30})], cancel_share)
    with streams:
        streams.await_turn()
    assert not streams.faults
    cluster.script.tokens = [71]
    with streams:
        streams.await_turn()
    assert set(streams.faults) == {"request 0 changed"}


def test_a_stream_that_ends_with_its_router_is_a_fault(cluster, tmp_path):
    with Cluster(RouterSettings(DeploymentSettings(MODEL, MODEL, tmp_path, VOCAB_SIZE, 100), 10, 10, SECRET)) as doomed:
        doomed.serve_from("attention-0", cluster.services[0].address)
        streams = Streams(cluster.enter_context(Client(doomed.address)), [([5], {"max_tokens": 30})])
        cluster.script.hold()
        cluster.script.allow(2)
        with streams:
            wait_for(lambda: streams.tokens == [2])
            doomed.close()
            wait_for(lambda: streams.faults)
    assert streams.faults[0].startswith("UnavailableError")


def test_a_bad_request_that_is_answered_is_a_fault(cluster):
    sender = BadRequests(cluster.url.removeprefix("http://"), Outages(), [], seed=0)
    sender.send(BadRequest("a cut body", "/v1/completions", b'{"prompt":'))
    sender.send(BadRequest("a good body", "/v1/completions", b'{"prompt": "a"}'))
    assert sender.refused == 1
    assert [fault[:26] for fault in sender.faults] == ["a good body got status 200"]
