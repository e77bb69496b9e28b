"""One detached cluster with groups on a real Ray: they come, die and go under load, and no stream notices."""

import os
import re
import signal
from types import SimpleNamespace

import pytest

from bench.harness.checked_streams import Streams, await_settled
from moesaic.router.client import Client
from tests.support.browser import needs_chromium, open_page
from tests.support.clusters import http_get, wait_for
from tests.support.detached import detached
from tests.support.exactness import REQUESTS
from tests.support.processes import moesaic

pytestmark = pytest.mark.slow

SETTINGS = [
    "groups=2",
    "router={grpc_port: 0, http_port: 0}",
    "attention={kv_cache: 64MiB, threads: 1}",
    "experts.threads=1",
    "log.level=warning",
]


@pytest.fixture(scope="module")
def cluster(tiny):
    with detached(tiny, SETTINGS) as started, Client(started.address) as client:
        url = f"http://{client.status().http_address}"
        requests = [(prompt, options | {"max_tokens": 200}) for prompt, options in REQUESTS[:4]]
        yield SimpleNamespace(**vars(started), client=client, url=url, streams=Streams(client, requests))


@pytest.fixture
def streams(cluster):
    with cluster.streams as streams:
        yield streams
    assert not streams.faults, cluster.log.read_text()


def metric(cluster, name):
    return sum(map(float, re.findall(rf"^moesaic_{name}\S* (\S+)", http_get(f"{cluster.url}/metrics")[1], re.M)))


def await_work_in_every_group(client):
    def rows():
        return {own.id: own.expert_rows for own in client.status().workers if own.role == "expert"}

    before = rows()
    wait_for(lambda: all(count > before[name] for name, count in rows().items()), 100, 0.1)


def test_every_group_serves_with_the_same_bits(cluster, streams):
    await_settled(cluster.client)
    await_work_in_every_group(cluster.client)
    streams.await_turn()
    assert metric(cluster, "group_ready") == 2


@needs_chromium
def test_the_page_shows_the_groups(cluster):
    with open_page(cluster.url) as page:
        page.wait_for_selector("#groups td")
        assert [row.split()[:4] for row in page.inner_text("#groups").splitlines()[1:]] == [
            [number, "ready", "1", "2"] for number in "01"
        ]


@pytest.mark.parametrize("role", ["", "expert"], ids=["all its workers", "its experts"])
def test_streams_go_on_in_another_group_when_one_is_killed(cluster, streams, role):
    client = cluster.client
    before = metric(cluster, "interruptions_total")
    await_work_in_every_group(client)
    pids = [own.pid for own in client.status().workers if own.group == 0 and own.role.startswith(role)]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: [group.state for group in client.status().groups.members] == ["starting", "ready"])
    streams.await_turn()
    assert metric(cluster, "interruptions_total") > before
    for pid in pids:
        await_settled(client, without=pid)
    await_work_in_every_group(client)


def test_a_group_drains_and_a_successor_brings_up_a_new_one_with_the_same_bits(cluster, streams):
    client = cluster.client
    before = metric(cluster, "interruptions_total")
    result = moesaic("scale", "--groups", "1", "--address", cluster.address)
    assert result.returncode == 0, result.stderr
    assert {worker.group for worker in client.status().workers} == {0}
    streams.await_turn()
    client.scale(groups=2)
    os.kill(client.status().controller.pid, signal.SIGKILL)
    await_settled(client)
    await_work_in_every_group(client)
    streams.await_turn()
    assert [group.number for group in client.status().groups.members] == [0, 2]
    assert metric(cluster, "interruptions_total") == before
