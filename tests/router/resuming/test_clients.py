"""What the Python clients do when they lose a router."""

import asyncio
import itertools
import socket
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic.protos.contracts.settings import DeploymentSettings, FallbackSettings, Traffic
from moesaic.protos.errors import UnavailableError
from moesaic.router.client import AsyncClient, Client, DeadlineExceededError, InvalidRequestError
from moesaic.router.messages.grpc_status import ROUTER_IS_LEAVING
from tests.router.resuming.relay import joined
from tests.support.clusters import LOOPBACK, wait_for
from tests.support.scripted import FILLER, MODEL, VOCAB_SIZE
from tests.support.tokenizers import EOS, ids

FOREVER_S = 3600  # a test that waits for a router where it should not will time out


@pytest.fixture
def nobody():
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        yield types.SimpleNamespace(address=f"{LOOPBACK}:{unused.getsockname()[1]}")


def started(cluster, client, **options):
    """A stream that has its first reply, and whose worker then stands still."""
    cluster.script.hold()
    cluster.script.allow(1)
    stream = client.stream("x", max_tokens=6, **options)
    next(stream)
    return stream


def test_both_clients_give_the_same_replies_though_every_call_is_cut(scripted, relay, client_of):
    clusters = scripted(), scripted()
    for cluster in clusters:
        cluster.script.tokens = [*ids("a猫 END? END!"), EOS]
    options = {"stop": "END!", "return_token_ids": True, "logprobs": 1}
    expected = list(clusters[0].client.stream("x", **options))
    relays = [relay(cluster, itertools.repeat(1)) for cluster in clusters]
    told = []
    assert list(client_of(*relays).stream("x", on_request_id=told.append, **options)) == expected
    assert sum(len(one.requests) for one in relays) == len(expected)  # the cut after the last reply needs no call
    assert [*{*relays[0].request_ids, *relays[1].request_ids}] == told

    async def stream():
        async with AsyncClient(", ".join(one.address for one in relays)) as client:
            return [reply async for reply in client.stream("x", **options)]

    assert asyncio.run(stream()) == expected


def test_many_prompts_with_many_answers_are_resumed(scripted, relay, client_of):
    cluster = scripted()
    client = client_of(relay(cluster, itertools.repeat(2)), relay(cluster, itertools.repeat(3)))
    options = {"n": 3, "max_tokens": 4, "return_token_ids": True}
    assert client.generate_many(["x", "y"], **options) == cluster.client.generate_many(["x", "y"], **options)


def test_a_cut_before_the_first_reply_starts_the_request_again(scripted, relay, client_of):
    cluster = scripted()
    assert client_of(relay(cluster, [0, 0])).generate("x", max_tokens=3) == cluster.client.generate("x", max_tokens=3)


def test_a_request_that_loses_every_router_is_given_up(scripted, relay, client_of):
    only = relay(scripted(), itertools.repeat(0))
    with pytest.raises(UnavailableError, match="lost 5 routers in a row") as caught:
        client_of(only, resume_timeout_s=FOREVER_S).generate("x", max_tokens=3)
    assert only.request_ids == [caught.value.request_id] * 5


def test_with_one_address_a_stream_waits_for_the_replacement_to_be_ready(scripted, relay, client_of):
    cluster, starting = scripted(), scripted(workers=0)
    first = relay(cluster)
    stream = started(cluster, client_of(first))
    first.close()
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(list, stream)
        replacement = relay(starting, port=first.port)
        wait_for(lambda: len(replacement.requests) > 1)
        starting.add_worker()
        assert (len(rest.result()), rest.result()[-1].usage.completion_tokens) == (5, 6)


@pytest.mark.parametrize(
    ("client_options", "options", "error", "cause"),
    [
        ({"resume_timeout_s": 0}, {}, UnavailableError, "no router took it within 0 s"),
        ({"resume_timeout_s": 0.3}, {}, UnavailableError, r"cut off .* no router took it within 0\.3 s"),
        ({"resume_timeout_s": FOREVER_S}, {"timeout_s": 2}, DeadlineExceededError, "(?i)deadline"),
    ],
)
def test_the_wait_for_a_router_is_bounded(scripted, relay, client_of, client_options, options, error, cause):
    cluster = scripted()
    only = relay(cluster)
    stream = started(cluster, client_of(only, **client_options), **options)
    only.close()
    with pytest.raises(error, match=cause):
        list(stream)


def test_one_deadline_spans_all_the_calls(scripted, relay, client_of):
    cluster = scripted()
    relays = [relay(cluster, itertools.repeat(1)) for _ in range(2)]
    with pytest.raises(DeadlineExceededError):
        client_of(*relays).generate("x", timeout_s=1)
    assert relays[1].requests


def test_closing_the_client_ends_a_stream_that_waits(scripted, relay, client_of):
    cluster = scripted()
    starting = relay(scripted(workers=0))
    client = client_of(relay(cluster, [1]), starting, resume_timeout_s=FOREVER_S)
    stream = started(cluster, client)
    cluster.router.set_workers({}, [])
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(list, stream)
        wait_for(lambda: starting.requests)
        client.close()
        assert rest.exception()


def test_a_stopping_cluster_is_not_waited_for(scripted, relay, client_of, nobody):
    cluster = scripted()
    stream = started(cluster, client_of(relay(cluster, [1]), nobody, resume_timeout_s=FOREVER_S))
    cluster.router.drain(0)
    with pytest.raises(UnavailableError, match=r"^the cluster is stopping$"):
        list(stream)


def test_a_stream_that_its_router_ends_to_be_replaced_goes_on(scripted, relay, client_of, monkeypatch):
    def leave(answer, progress):
        monkeypatch.undo()
        answer.fail(UnavailableError(ROUTER_IS_LEAVING))

    cluster = scripted()
    stream = started(cluster, cluster.client)
    monkeypatch.setattr("moesaic.router.dispatch.answer.Answer.advance", leave)
    cluster.script.release()
    assert (len(list(stream)), cluster.metric("requests_total", outcome="unavailable")) == (5, 1)


def test_a_resumed_stream_waits_for_room_in_the_queue(scripted, relay, client_of):
    cluster, full = scripted(), scripted(max_requests=1)
    other = started(full, full.client)
    first, second = relay(cluster), relay(full)
    stream = started(cluster, client_of(first, second))
    first.close()
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(list, stream)
        wait_for(lambda: len(second.requests) > 1)
        full.script.release()
        assert len(rest.result()) == len(list(other)) == 5


def test_a_stream_never_goes_on_with_other_weights(scripted, relay, client_of):
    cluster, other = scripted(), scripted()
    other.engines[0].system_fingerprint = "fp_other"
    first = relay(cluster)
    stream = started(cluster, client_of(first, other, resume_timeout_s=FOREVER_S))
    first.close()
    with pytest.raises(UnavailableError, match=r"cut off .* system_fingerprint .* 'fp_other'"):
        next(stream)


def test_a_stream_stays_with_its_deployment_while_that_drains_and_ends_once_it_is_gone(
    folder, scripted, relay, client_of
):
    cluster = scripted()
    new = DeploymentSettings(MODEL, MODEL, folder, VOCAB_SIZE, 4096, number=2)
    cluster.router.add_deployment(new)
    cluster.owners["attention-1"] = new.id
    cluster.add_worker()
    cluster.scripts[1].tokens = [FILLER + 1] * 6
    client = client_of(*(relay(cluster, itertools.repeat(1)) for _ in range(2)), resume_timeout_s=FOREVER_S)
    stream = client.stream("x", max_tokens=6, model=MODEL)
    assert next(stream).deployment == f"{MODEL}@1"
    cluster.router.set_traffic([Traffic(new.id, MODEL, 1), Traffic(f"{MODEL}@1", MODEL, 0)])
    assert next(stream).token_ids == [FILLER]
    cluster.router.set_traffic([Traffic(new.id, MODEL, 1)])
    cluster.router.remove_deployment(f"{MODEL}@1")
    with pytest.raises(UnavailableError, match=r"cut off .* not 'scripted@1'"):
        next(stream)


def test_a_stream_that_a_fallback_answered_is_not_resumed(scripted, relay, client_of):
    other = scripted()
    cluster = scripted(workers=0, router={"fallback": FallbackSettings(other.router.grpc_address)})
    only = relay(cluster, [1])
    with pytest.raises(UnavailableError, match="cannot be resumed, since a fallback"):
        client_of(only, other).generate("x", max_tokens=3)


def test_a_router_that_knows_no_resuming_doubles_nothing(scripted, relay, client_of):
    cluster = scripted()
    old = relay(cluster, [1])
    old.change_reply = lambda reply: reply.ClearField("resume_token")
    old.change_request = lambda request: request.ClearField("resume")
    with pytest.raises(UnavailableError, match=r"Socket closed.* release 0\.1\.0"):
        client_of(old, resume_timeout_s=FOREVER_S).generate("x", max_tokens=3)
    assert len(old.requests) == 1

    first = relay(cluster)
    stream = started(cluster, client_of(first, old, resume_timeout_s=FOREVER_S))
    first.close()
    cluster.script.release()
    with pytest.raises(UnavailableError, match="of a release that cannot resume"):
        next(stream)


def test_new_calls_try_each_address_once(scripted, client_of, nobody):
    cluster = scripted()
    assert client_of(nobody, scripted(workers=0), cluster).generate("x", max_tokens=1).token_ids == [FILLER]
    client = client_of(nobody, cluster)
    assert (client.describe().name, client.address) == ("scripted", cluster.address)

    async def describe():
        async with AsyncClient([nobody.address, cluster.address]) as client:
            return await client.describe()

    assert asyncio.run(describe()).name == "scripted"
    with pytest.raises(UnavailableError, match=f"^no cluster answers at {nobody.address}"):
        client_of(nobody, resume_timeout_s=FOREVER_S).generate("x")


def test_a_bad_request_goes_to_one_router_only(scripted, relay, client_of):
    cluster = scripted()
    second = relay(cluster)
    with pytest.raises(InvalidRequestError, match="max_tokens"):
        client_of(cluster, second).generate("x", max_tokens=0)
    assert not second.requests


@pytest.mark.parametrize("address", ["", [], f"{LOOPBACK}:1,", [1], None])
def test_a_bad_list_of_addresses_is_refused(address):
    with pytest.raises(InvalidRequestError, match="must be HOST:PORT"):
        Client(address)


def test_a_stream_survives_its_router_and_then_its_worker(scripted, relay, client_of):
    cluster = scripted()
    expected = joined(cluster.client.stream("x", max_tokens=6))
    cluster.script.hold()
    cluster.script.allow(1)
    second = relay(cluster)
    stream = client_of(relay(cluster, [1]), second).stream("x", max_tokens=6)
    with ThreadPoolExecutor() as threads:
        replies = threads.submit(joined, stream)
        wait_for(lambda: second.request_ids)
        cluster.add_worker()
        cluster.services[0].close()
        assert replies.result() == expected
