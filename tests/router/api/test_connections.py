"""HTTP clients that are silent, slow or unusual, or that never read, on real sockets."""

import contextlib
import gzip
import http.client
import json
import select
import socket
import ssl
import zlib

import pytest
import trustme

from bench.harness import connection_loads
from bench.harness.connection_loads import REQUEST_BYTES, post
from moesaic.protos.contracts.settings import TlsSettings
from tests.support.clusters import LOOPBACK, wait_for
from tests.support.lone_router import lone_router
from tests.support.raw_calls import refusal, send
from tests.support.scripted import ScriptedCluster

ONE_TOKEN = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
ENDLESS = json.dumps({"prompt": "a", "max_tokens": 500_000, "stream": True, "logprobs": 20}).encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def limit(monkeypatch):
    return lambda name, value: monkeypatch.setattr(f"moesaic.router.{name}", value)


def connect(stack, address, data=b""):
    client = stack.enter_context(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(20)
    client.connect(address)
    client.sendall(data)
    return client


def ask(cluster, data=b""):
    return connect(cluster, cluster.router.http_address, data)


def reply_on(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def until_closed(client):
    with client.makefile("rb") as stream:
        return stream.read()


def with_small_buffers(cluster):
    """The kernel would take megabytes of a reply that nobody reads."""
    cluster.router._ports.http._acceptor._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return cluster


def dropped(cluster, reason):
    return cluster.metric("http_connections_dropped_total", reason=reason)


def test_clients_that_stall_are_told_so_and_counted(scripted, limit):
    limit("api.http.connection_table.SEND_TIMEOUT_S", 0.3)
    cluster = scripted()
    cluster.script.hold()
    patient = ask(cluster, post(ONE_TOKEN))
    stalled = [ask(cluster, data) for data in (b"", HEALTH[:-9], post(ONE_TOKEN)[:-1])]
    stalled.append(second := ask(cluster, HEALTH))
    assert reply_on(second)[0] == 200
    second.sendall(b"GE")
    assert [until_closed(client)[:12] for client in stalled] == [b"HTTP/1.1 408"] * 4
    assert (dropped(cluster, "headers_timeout"), dropped(cluster, "body_timeout")) == (3, 1)
    cluster.script.release()
    assert reply_on(patient)[0] == 200


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\nX: ", post(b" " * 60_000)[:-60_000]], ids=["head", "body"])
def test_a_byte_now_and_then_earns_no_time(scripted, limit, start):
    limit("api.http.connection_table.SEND_TIMEOUT_S", 0.2)
    client = ask(scripted(), start)
    wait_for(lambda: select.select([client], [], [], 0)[0] or not client.send(b"x"), timeout_s=20)
    assert reply_on(client)[0] == 408


def test_a_silent_client_is_dropped_before_its_tls_handshake(scripted, limit, tmp_path):
    limit("api.http.connection_table.SEND_TIMEOUT_S", 0.5)
    authority = trustme.CA()
    authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "server.pem")
    authority.configure_trust(context := ssl.create_default_context())
    cluster = scripted(router={"tls": TlsSettings(both, both)})
    silent = ask(cluster)
    with context.wrap_socket(ask(cluster), server_hostname=LOOPBACK) as greeted:
        assert reply_on(greeted)[0] == 408
    assert until_closed(silent) == b""


def test_an_idle_connection_is_kept_for_keep_alive_s(scripted):
    client = ask(scripted(router={"keep_alive_s": 0.2}), HEALTH)
    assert reply_on(client)[0] == 200
    assert until_closed(client) == b""


def test_stalled_uploads_share_a_bound_and_shut_nobody_out(scripted, limit):
    cluster = scripted()
    large = post(ONE_TOKEN.ljust(REQUEST_BYTES))
    stalled = [ask(cluster, large[:-1]) for _ in range(connection_loads.FULL_BODIES + 4)]
    wait_for(lambda: len(select.select(stalled, [], [], 0)[0]) >= 3, timeout_s=10)
    refused = select.select(stalled, [], [], 0)[0]
    assert {reply_on(client)[0] for client in refused} == {429}
    assert reply_on(ask(cluster, post(ONE_TOKEN)))[0] == 200
    limit("admission.byte_budget._GRACE_S", 0)
    stalled.append(ask(cluster, large[:-1]))
    assert reply_on(ask(cluster, large))[0] == 200
    assert dropped(cluster, "memory_limit") >= 1


def test_a_body_stops_counting_once_it_is_parsed(scripted, limit):
    limit("api.http.connection_table.MAX_HELD_REQUEST_BYTES", 100_000)
    cluster = scripted()
    cluster.script.hold()
    clients = []
    for count in range(1, 4):
        clients.append(ask(cluster, post(ONE_TOKEN.ljust(90_000))))
        wait_for(lambda count=count: sum(cluster.router.poll().open_jobs.values()) == count)
    cluster.script.release()
    assert [reply_on(client)[0] for client in clients] == [200] * 3


def test_a_client_that_never_reads_is_dropped_and_its_request_freed(scripted, limit):
    limit("api.http.connection_table.READ_TIMEOUT_S", 0.2)
    cluster = with_small_buffers(scripted())
    ask(cluster, post(ENDLESS))
    wait_for(lambda: dropped(cluster, "read_timeout") == 1, interval_s=0.2)
    wait_for(lambda: cluster.metric("requests_total", outcome="cancelled") == 1)
    cluster.wait_until_idle()


def test_unread_replies_share_a_bound(scripted, limit):
    limit("api.http.connection_table.MAX_HELD_REPLY_BYTES", 200_000)
    limit("admission.byte_budget._GRACE_S", 1000)
    cluster = with_small_buffers(scripted())
    request = post(json.dumps({"prompt": "a" * 10_000}).encode(), path="/tokenize")
    deaf = ask(cluster, post(json.dumps({"prompt": "a" * 100_000}).encode(), path="/tokenize"))
    assert deaf.recv(12) == b"HTTP/1.1 200"
    assert reply_on(ask(cluster, request))[0] == 429
    assert reply_on(ask(cluster, post(ONE_TOKEN)))[0] == 200
    limit("admission.byte_budget._GRACE_S", 0)
    assert reply_on(ask(cluster, request))[0] == 200
    assert dropped(cluster, "memory_limit") == 1


@pytest.mark.slow
def test_health_answers_when_clients_want_more_files_than_there_are(folder):
    with lone_router(folder, most_files=256, is_held=True) as router, contextlib.ExitStack() as stack:
        for data in (b"", HEALTH[:-9], post(ONE_TOKEN)[:-1]):
            for _ in range(260):
                connect(stack, router.http, data)
            assert reply_on(connect(stack, router.http, HEALTH))[0] == 200
        stack.close()
        for _ in range(260):
            connect(stack, router.grpc)
        assert reply_on(connect(stack, router.http, HEALTH))[0] == 200
        waiting = [connect(stack, router.http, post(ONE_TOKEN)) for _ in range(260)]
        assert reply_on(connect(stack, router.http, HEALTH))[0] == 200
        assert {reply_on(client)[0] for client in select.select(waiting, [], [], 0)[0]} == {429}


def test_every_request_of_a_burst_is_refused_when_the_queue_is_full(scripted):
    cluster = scripted(max_requests=1)
    cluster.script.hold()
    assert ask(cluster, post(ENDLESS)).recv(12) == b"HTTP/1.1 200"
    outcome = connection_loads.burst(cluster.router.http_address, 200)
    assert (outcome.statuses, set(outcome.probes)) == ({"429": 200}, {"200"})


def test_an_offer_to_upgrade_is_declined_and_the_body_kept(scripted):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQAoAAAAAIAAAAA")
    cluster = scripted()
    client = ask(cluster)
    for _ in range(2):
        client.sendall(post(ONE_TOKEN, *offer))
        assert reply_on(client)[0] == 200
    client.sendall(post(json.dumps({"prompt": "a", "max_tokens": 500_000}).encode(), *offer))
    wait_for(lambda: len(cluster.script.prompts) == 3)
    client.close()
    wait_for(lambda: cluster.metric("requests_total", outcome="cancelled") == 1)


def test_http_1_0_gets_a_stream_without_chunks(scripted):
    request = post(json.dumps({"prompt": "a", "max_tokens": 2, "stream": True}).encode())
    head, _, body = until_closed(ask(scripted(), request.replace(b"HTTP/1.1", b"HTTP/1.0"))).partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert body.startswith(b"data: {")
    assert body.endswith(b"}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
def test_a_client_that_sends_all_of_too_large_a_body_gets_its_413(scripted, connection):
    cluster = scripted()
    assert refusal(send(cluster, "/v1/completions", b" " * (REQUEST_BYTES + 1), Connection=connection))[0] == 413
    assert refusal(send(cluster, "/nowhere", b" " * REQUEST_BYTES, Connection=connection))[0] == 404


def test_a_client_that_asks_before_sending_is_told_to_go_on_or_refused(scripted):
    cluster = scripted()
    client = ask(cluster, post(ONE_TOKEN, "Expect: 100-continue").removesuffix(ONE_TOKEN))
    assert client.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
    client.sendall(ONE_TOKEN)
    assert reply_on(client)[0] == 200
    too_large = {"Content-Length": str(REQUEST_BYTES + 1), "Expect": "100-continue"}
    response = send(cluster, "/v1/completions", None, **too_large).getresponse()
    assert (response.status, response.headers["connection"]) == (413, "close")


def test_a_compressed_body_is_expanded_up_to_the_limit(scripted):
    cluster = scripted()

    def sent(body, encoding="gzip"):
        return send(cluster, "/v1/completions", body, **{"Content-Encoding": encoding})

    whole = gzip.compress(ONE_TOKEN)
    assert sent(gzip.compress(ONE_TOKEN.rjust(REQUEST_BYTES))).getresponse().status == 200
    assert sent(bytes([byte]) for byte in whole).getresponse().status == 200
    assert sent(zlib.compress(ONE_TOKEN), "deflate").getresponse().status == 200
    for connection, status, cause in [
        (sent(gzip.compress(ONE_TOKEN.rjust(REQUEST_BYTES + 1))), 413, "the expanded body is larger"),
        (sent(ONE_TOKEN), 400, "not valid gzip"),
        (sent(whole[:-1]), 400, "cut short"),
        (sent(whole + b"x"), 400, "goes on after"),
        (sent(whole, "br"), 415, "'br' is not supported"),
    ]:
        seen, message = refusal(connection)
        assert (seen, cause in message) == (status, True), message


def test_headers_and_chunks_have_limits(scripted):
    address = scripted().router.http_address
    for load, most in [
        (connection_loads.large_headers, connection_loads.HEADER_BYTES),
        (connection_loads.tiny_chunks, connection_loads.CHUNKS),
    ]:
        assert [load(address, 1, size).statuses for size in (most, most + 1)] == [{"200": 1}, {"400": 1}]


def test_closing_the_router_ends_an_open_stream_with_an_error_and_closes_an_idle_connection(folder):
    with contextlib.ExitStack() as clients:
        with ScriptedCluster(folder) as cluster:
            cluster.script.hold()
            idle, streaming = (connect(clients, cluster.router.http_address, data) for data in (HEALTH, post(ENDLESS)))
            assert reply_on(idle)[0] == 200
            assert streaming.recv(12) == b"HTTP/1.1 200"
            cluster.services[0].close()
        assert until_closed(idle) == b""
        assert b"the cluster is stopping" in until_closed(streaming)


def test_pipelined_requests_are_answered_in_order(scripted):
    last = HEALTH.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
    replies = until_closed(ask(scripted(), post(ONE_TOKEN) + post(b"{") + last))
    assert [part[:3] for part in replies.split(b"HTTP/1.1 ")[1:]] == [b"200", b"400", b"200"]
