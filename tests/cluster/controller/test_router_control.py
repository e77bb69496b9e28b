"""The real router's end of the controller's long poll."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.router.client import InvalidRequestError
from tests.support.clusters import start_cluster

FOR_EVER_S = 10_000


@pytest.fixture(scope="module")
def cluster(tiny):
    with ThreadPoolExecutor() as threads, start_cluster(tiny) as cluster:
        cluster.threads = threads
        yield cluster


def test_a_poll_returns_an_order_which_stays_until_it_is_answered(cluster):
    router = cluster.router
    poll = cluster.threads.submit(router.poll, FOR_EVER_S, router.poll())
    order = cluster.threads.submit(cluster.client.scale, attention=2)
    [number] = poll.result(30).orders
    assert list(router.poll(FOR_EVER_S).orders) == [number]
    router.show(StatusReply(), {number: "no room"})
    with pytest.raises(InvalidRequestError, match="no room"):
        order.result(30)
    assert not router.poll().orders


def test_a_poll_returns_when_a_worker_leaves_service(cluster):
    known = cluster.router.poll()
    assert known.uses("attention-0")
    poll = cluster.threads.submit(cluster.router.poll, FOR_EVER_S, known)
    cluster.router.set_workers(cluster.addresses, [])
    assert not poll.result(30).uses("attention-0")
