"""The gRPC port under pings, queues, and large or missing messages."""

import contextlib
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from bench.harness import connection_loads
from bench.harness.connection_loads import REQUEST_BYTES, padded_message
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CHANNEL_OPTIONS
from moesaic.router import client as client_module
from tests.support.clusters import LOOPBACK, wait_for

TOKENIZE = "/moesaic.v1.Inference/Tokenize"
ONE_TOKEN = GenerateRequest(prompt="a", sampling=Sampling(max_tokens=1))
PING = b"\x00\x00\x08\x06\x00\x00\x00\x00\x00"  # the header of HTTP/2's frame
Code = grpc.StatusCode


@pytest.fixture
def limit(monkeypatch):
    return lambda name, value: monkeypatch.setattr(f"moesaic.router.{name}", value)


def open_channel(cluster, *options, address=None):
    return cluster.enter_context(grpc.insecure_channel(address or cluster.address, (*CHANNEL_OPTIONS, *options)))


def silent_call(cluster, channel):
    nothing = queue.SimpleQueue()
    cluster.callback(nothing.put, None)
    return channel.stream_unary(TOKENIZE).future(iter(nothing.get, None), timeout=20)


class PingCounter:
    """Passes one connection on to the gRPC port, and counts its client's pings."""

    def __init__(self, cluster):
        self._sent = bytearray()
        self._listener = cluster.enter_context(socket.create_server((LOOPBACK, 0)))
        self._router = cluster.enter_context(socket.create_connection(cluster.router.grpc_address))
        self.address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def pings(self):
        return self._sent.count(PING)

    def _serve(self):
        with self._listener.accept()[0] as client:
            threading.Thread(target=self._copy, args=(self._router, client, bytearray()), daemon=True).start()
            self._copy(client, self._router, self._sent)

    def _copy(self, source, target, record):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                target.sendall(data)


@pytest.mark.slow
def test_a_client_that_pings_often_keeps_its_quiet_stream(scripted):
    cluster = scripted()
    cluster.script.hold()
    counter = PingCounter(cluster)
    options = ("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)
    call = InferenceStub(open_channel(cluster, *options, address=counter.address)).Generate(ONE_TOKEN)
    wait_for(lambda: counter.pings >= 6 or call.done())
    cluster.script.release()
    assert [len(reply.token_ids) for reply in call] == [1]


@pytest.mark.slow
def test_our_client_pings_during_a_quiet_stream(scripted, monkeypatch):
    real_channel = grpc.insecure_channel

    def hurried_channel(address, options):
        sooner = [(name, value // 100 if name == "grpc.keepalive_time_ms" else value) for name, value in options]
        return real_channel(address, [*sooner, ("grpc.http2.bdp_probe", 0)])  # its probes are pings too

    monkeypatch.setattr(grpc, "insecure_channel", hurried_channel)
    cluster = scripted()
    cluster.script.hold()
    counter = PingCounter(cluster)
    client = cluster.enter_context(client_module.Client(counter.address))
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(client.generate, "a", max_tokens=1, timeout_s=25)
        wait_for(lambda: counter.pings >= 3 or answer.done())
        cluster.script.release()
        assert answer.result().token_ids


@pytest.mark.slow
def test_calls_wait_for_a_router_that_is_busy_for_over_30_seconds(scripted):
    cluster = scripted(workers=0)
    check = health_pb2_grpc.HealthStub(open_channel(cluster)).Check
    request = health_pb2.HealthCheckRequest()
    check(request)
    busy, free = threading.Event(), threading.Event()
    cluster.callback(free.set)
    cluster.router._loop.call_soon_threadsafe(lambda: (busy.set(), free.wait()))
    busy.wait()
    calls = [check.future(request) for _ in range(20)]
    assert check.future(request, timeout=32).code() == Code.DEADLINE_EXCEEDED
    free.set()
    assert {call.code() for call in calls} == {Code.OK}


def test_a_message_just_over_the_limit_is_invalid_and_a_far_larger_one_is_not_read(scripted):
    cluster = scripted()
    call = open_channel(cluster).unary_unary(TOKENIZE)
    sizes = [REQUEST_BYTES, REQUEST_BYTES + 1, 2 * REQUEST_BYTES + 1]
    codes = [call.future(padded_message(size)).code() for size in sizes]
    assert codes == [Code.OK, Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED]
    with pytest.raises(client_module.InvalidRequestError, match="the limit is 8,388,608"):
        cluster.client.generate("a" * 3 * REQUEST_BYTES)


def test_other_services_take_only_short_and_valid_messages(scripted):
    call = open_channel(scripted(workers=0)).unary_unary("/grpc.health.v1.Health/Check")
    assert [call.future(message).code() for message in (padded_message(5000), b"\xff")] == [Code.INVALID_ARGUMENT] * 2


def test_a_call_that_sends_no_message_is_ended_and_counted(scripted, limit):
    limit("api.grpc.message_limits.MESSAGE_TIMEOUT_S", 0.3)
    cluster = scripted(workers=0)
    call = silent_call(cluster, open_channel(cluster))
    assert (call.code(), "did not arrive" in call.details()) == (Code.DEADLINE_EXCEEDED, True)
    assert cluster.metric("grpc_calls_dropped_total") == 1


def test_silent_calls_shut_nobody_out_and_leave_no_turn_taken(scripted, limit):
    limit("api.grpc.read_turns._GRACE_S", 0.3)
    cluster = scripted()
    channel = open_channel(cluster)
    calls = [silent_call(cluster, channel) for _ in range(3 * connection_loads.GRPC_READERS)]
    assert [len(reply.token_ids) for reply in InferenceStub(channel).Generate(ONE_TOKEN, timeout=15)] == [1]
    wait_for(lambda: sum(not call.done() for call in calls) <= connection_loads.GRPC_READERS)
    assert {call.code() for call in calls if call.done()} == {Code.RESOURCE_EXHAUSTED}
    for call in calls:
        call.cancel()
    limit("api.grpc.read_turns._GRACE_S", 1000)
    for _ in range(connection_loads.GRPC_READERS - 1):
        calls.append(silent_call(cluster, channel))
    assert channel.unary_unary(TOKENIZE).future(padded_message(0), timeout=15).code() == Code.OK


def test_a_message_stops_counting_once_it_is_parsed(scripted, limit):
    limit("api.grpc.message_limits.MAX_HELD_REQUEST_BYTES", 100_000)
    cluster = scripted()
    cluster.script.hold()
    generate = open_channel(cluster).unary_stream("/moesaic.v1.Inference/Generate")
    calls = []
    for _ in range(3):
        calls.append(generate(ONE_TOKEN.SerializeToString() + padded_message(90_000)))
        calls[-1].initial_metadata()
    cluster.script.release()
    assert [len(list(call)) for call in calls] == [1] * 3


def test_unread_replies_share_a_bound(scripted, limit):
    limit("api.grpc.message_limits.MAX_HELD_REPLY_BYTES", 10_000)
    cluster = scripted()
    deaf = open_channel(cluster, ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024))
    request = GenerateRequest(prompt="a" * 100_000).SerializeToString()
    unread = deaf.unary_stream(TOKENIZE)(request)
    call = open_channel(cluster).unary_unary(TOKENIZE)
    wait_for(lambda: call.future(request).code() == Code.RESOURCE_EXHAUSTED, timeout_s=15)
    assert cluster.client.tokenize("a")
    unread.cancel()
    wait_for(lambda: call.future(request).code() == Code.OK)
