"""One router passes its ports to another."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from moesaic.protos.contracts.router_report import PortState
from moesaic.protos.contracts.settings import Succession
from moesaic.protos.process.network import listen
from moesaic.protos.process.socket_loans import Lender, borrow
from moesaic.router.client import Client
from moesaic.router.server import RouterServer
from tests.support.clusters import wait_for
from tests.support.held_streams import TOKENS, begun_stream, ends_whole
from tests.support.scripted import MODEL, SECRET


def successor(cluster, lender, waits):
    old = cluster.router
    new = RouterServer(old.current_settings(), old.grpc_address, old.http_address, Succession((lender,), waits))
    cluster.callback(new.close)
    new.load_tokenizer()
    return new


def hand_over(cluster, timeout_s=60):
    new = successor(cluster, cluster.router.info.lender, waits=True)
    new.set_workers(cluster.addresses, list(cluster.addresses))
    new.open_ports()
    wait_for(lambda: new.poll().ports is PortState.OPENING)
    cluster.router.leave(timeout_s)
    wait_for(lambda: new.poll().ports is PortState.OPEN)
    return new


def complete(connection):
    connection.request("POST", "/v1/completions", json.dumps({"model": MODEL, "prompt": "a", "max_tokens": 1}))
    response = connection.getresponse()
    response.read()
    return response.status, response.getheader("connection")


def test_the_old_router_finishes_what_it_has_while_the_new_one_takes_the_connections(scripted):
    cluster = scripted()
    old = cluster.router
    kept = http.client.HTTPConnection(*old.http_address)
    assert complete(kept) == (200, None)
    cluster.script.hold()
    web = cluster.openai().completions.create(model=MODEL, prompt="a", max_tokens=TOKENS, stream=True)
    stream = begun_stream(cluster.enter_context(Client(cluster.address, resume_timeout_s=0)), cluster.script)

    new = hand_over(cluster)
    assert cluster.get("/health")[0] == 200
    assert cluster.client.describe().name == MODEL
    assert old.poll().ports is PortState.LEAVING
    cluster.script.release()
    assert complete(kept) == (200, "close")
    assert complete(kept) == (200, None)
    assert list(web)[-1].choices[0].finish_reason == "length"
    assert ends_whole(stream)
    assert [own.poll().deployments[f"{MODEL}@1"].offered for own in (old, new)] == [4, 1]
    wait_for(lambda: old.poll().ports is PortState.CLOSED)
    assert complete(kept) == (200, None)
    kept.close()


def test_what_outlasts_the_drain_is_resumed_by_the_python_client_and_ends_with_a_cause_over_http(scripted):
    cluster = scripted()
    cluster.script.hold()
    web = cluster.openai().completions.create(model=MODEL, prompt="a", max_tokens=TOKENS, stream=True)
    stream = begun_stream(cluster.client, cluster.script)
    hand_over(cluster, timeout_s=0.1)
    with pytest.raises(openai.APIError, match="being replaced"):
        list(web)
    cluster.script.release()
    assert ends_whole(stream)


def test_connections_to_a_held_port_wait_until_the_next_router_can_answer_them(scripted):
    cluster = scripted()
    address = cluster.router.http_address
    with borrow(cluster.router.info.lender, SECRET) as held, ThreadPoolExecutor(1) as thread:
        lender = Lender(held, SECRET)
        cluster.router.leave(0)
        wait_for(lambda: cluster.router.poll().ports is PortState.CLOSED)
        waiting = http.client.HTTPConnection(*address, timeout=60)
        waiting.connect()
        answer = thread.submit(complete, waiting)
        new = successor(cluster, lender.name, waits=False)
        new.set_workers(cluster.addresses, list(cluster.addresses))
        assert answer.result() == (200, None)
        waiting.close()
        lender.close()
    new.leave(0)
    wait_for(lambda: new.poll().ports is PortState.CLOSED)
    listen(address, "the port is free again").close()


def test_the_socket_is_lent_only_for_the_clusters_secret():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        lender = Lender(listener, SECRET)
        assert borrow(lender.name, "a guess") is None
        with borrow(lender.name, SECRET) as borrowed:
            assert borrowed.getsockname() == listener.getsockname()
            assert not borrowed.get_inheritable()
        lender.close()
        assert borrow(lender.name, SECRET) is None
