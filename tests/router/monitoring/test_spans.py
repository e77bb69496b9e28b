"""Spans, as a collector receives them."""

import contextlib
import http.server
import socket
import subprocess
import sys
import threading
import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.router.client import InvalidRequestError, UnavailableError
from moesaic.router.monitoring import spans
from tests.support.clusters import LOOPBACK, bits, start_cluster, wait_for
from tests.support.scripted import MODEL, ScriptedCluster

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"
PHASES = ["queue", "prefill", "decode"]


class Collector(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__((LOOPBACK, 0), Export)
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        self.spans, self.bodies = [], []

    def request(self, request_id):
        """The span of a request, and those under it. A request's own span is the last to be sent."""
        [span] = wait_for(
            lambda: [own for own in self.spans if attributes(own).get("moesaic.request_id") == request_id]
        )
        return span, [own for own in self.spans if own.parent_span_id == span.span_id]


class Export(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.bodies.append(body)
        [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
        assert attributes(resource.resource)["service.name"] == "moesaic"
        self.server.spans += resource.scope_spans[0].spans
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def attributes(span):
    return {entry.key: getattr(entry.value, entry.value.WhichOneof("value")) for entry in span.attributes}


def names(phases):
    return [phase.name for phase in phases]


@pytest.fixture(autouse=True)
def send_soon_and_directly(monkeypatch):
    monkeypatch.setattr(spans, "_SEND_EVERY_MS", 10)
    monkeypatch.setenv("no_proxy", LOOPBACK)


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def traced(collector, scripted):
    return lambda router=None, **options: scripted(router={"otlp_endpoint": collector.url, **(router or {})}, **options)


def test_a_request_continues_its_callers_trace_over_both_apis(traced, collector):
    cluster = traced()
    before_ns = time.time_ns()
    cluster.client.generate("private", max_tokens=3, request_id="grpc", traceparent=TRACEPARENT)
    headers = {"x-request-id": "http", "traceparent": TRACEPARENT}
    cluster.openai().completions.create(model=MODEL, prompt="private", max_tokens=3, extra_headers=headers)
    for request_id in ("grpc", "http"):
        span, phases = collector.request(request_id)
        assert (span.name, span.kind) == (f"generate_content {MODEL}", Span.SPAN_KIND_SERVER)
        assert (span.parent_span_id.hex(), span.status.code) == (PARENT_ID, Status.STATUS_CODE_UNSET)
        assert {own.trace_id.hex() for own in (span, *phases)} == {TRACE_ID}
        assert names(phases) == PHASES
        times_ns = [time_ns for own in phases for time_ns in (own.start_time_unix_nano, own.end_time_unix_nano)]
        times_ns = [before_ns, span.start_time_unix_nano, *times_ns, span.end_time_unix_nano, time.time_ns()]
        assert times_ns == sorted(times_ns)
        said = attributes(span)
        assert said["gen_ai.usage.input_tokens"] == len(cluster.client.tokenize("private"))
        assert (said["gen_ai.usage.output_tokens"], said["gen_ai.response.model"]) == (3, MODEL)
        assert said["gen_ai.response.finish_reasons"].values[0].string_value == "length"
    assert b"private" not in b"".join(collector.bodies)


def test_a_malformed_traceparent_starts_a_new_trace_and_an_unsampled_one_none(traced, collector):
    cluster = traced()
    cluster.client.generate("a", max_tokens=1, traceparent=TRACEPARENT[:-1] + "0")
    web = cluster.openai()
    malformed = ["nonsense", "two words", TRACEPARENT[:-4], f"00-{'0' * 32}-{PARENT_ID}-01", f"ff{TRACEPARENT[2:]}"]
    for number, traceparent in enumerate(malformed):
        headers = {"x-request-id": str(number), "traceparent": traceparent}
        web.completions.create(model=MODEL, prompt="a", max_tokens=1, extra_headers=headers)
        assert not collector.request(str(number))[0].parent_span_id
    assert len(collector.spans) == 4 * len(malformed)
    assert TRACE_ID not in {span.trace_id.hex() for span in collector.spans}


def test_a_refused_request_has_an_error_without_its_message(traced, collector):
    with pytest.raises(InvalidRequestError, match="private"):
        traced().client.generate([{"role": "user", "content": "a"}], tool_choice="private", request_id="refused")
    span, phases = collector.request("refused")
    assert (span.status.code, attributes(span)["error.type"], phases) == (Status.STATUS_CODE_ERROR, "invalid", [])
    assert b"private" not in b"".join(collector.bodies)


def started_stream(cluster, request_id):
    """A stream that has its first token, and whose worker then stands still."""
    cluster.script.hold()
    cluster.script.allow(1)
    stream = cluster.client.stream([5], max_tokens=20, request_id=request_id)
    next(stream)
    return stream


def test_a_cancelled_request_has_the_phases_that_it_reached(traced, collector):
    cluster = traced(max_running=1)
    decoding = started_stream(cluster, "decoding")

    def leave(request_id):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cluster.client.generate([6], request_id="queued", on_request_id=leave)
    decoding.close()
    for request_id, reached in (("queued", ["queue"]), ("decoding", PHASES)):
        span, phases = collector.request(request_id)
        assert (attributes(span)["moesaic.outcome"], span.status.code) == ("cancelled", Status.STATUS_CODE_UNSET)
        assert names(phases) == reached


def test_a_request_that_goes_on_after_losing_its_worker_has_each_phase_once(traced, collector):
    cluster = traced()
    stream = started_stream(cluster, "resumed")
    cluster.services[0].close()
    cluster.add_worker()
    assert len(list(stream)) == 19
    span, phases = collector.request("resumed")
    assert (attributes(span)["gen_ai.usage.output_tokens"], names(phases)) == (20, PHASES)


def test_a_request_that_no_worker_takes_over_has_an_error(traced, collector):
    cluster = traced(router={"recovery_timeout_s": 0.05})
    stream = started_stream(cluster, "lost")
    cluster.services[0].close()
    with pytest.raises(UnavailableError):
        list(stream)
    span, phases = collector.request("lost")
    assert (attributes(span)["error.type"], names(phases)) == ("unavailable", PHASES)


def test_the_fallback_continues_the_same_trace(traced, collector):
    cluster = traced(workers=0, router={"fallback": FallbackSettings(traced().address)})
    cluster.client.generate("a", max_tokens=2, traceparent=TRACEPARENT)
    wait_for(lambda: len(collector.spans) == 5)
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE_ID}
    assert sum("moesaic.forwarded" in attributes(span) for span in collector.spans) == 1


def test_closing_sends_the_spans_of_the_requests_that_it_ends(folder, collector, monkeypatch):
    monkeypatch.setattr(spans, "_SEND_EVERY_MS", 600_000)
    with ScriptedCluster(folder, router={"otlp_endpoint": f"{collector.url}/v1/traces"}) as cluster:
        stream = started_stream(cluster, "open")
    assert names(collector.request("open")[1]) == PHASES
    stream.close()


@pytest.mark.parametrize("is_listening", [False, True], ids=["dead", "silent"])
def test_a_bad_collector_holds_up_neither_requests_nor_the_shutdown(folder, is_listening, monkeypatch):
    monkeypatch.setattr(spans, "_MAX_QUEUED_SPANS", 512)
    monkeypatch.setattr(spans, "_CLOSE_TIMEOUT_S", 0.1)
    with socket.socket() as port, contextlib.ExitStack() as running:
        port.bind((LOOPBACK, 0))
        if is_listening:
            port.listen()
        settings = {"otlp_endpoint": f"http://{LOOPBACK}:{port.getsockname()[1]}"}
        cluster = running.enter_context(ScriptedCluster(folder, router=settings))
        cluster.client.generate_many([[5]] * 150, max_tokens=1, timeout_s=8)  # an export gives up after 10 s
        closing_s = time.monotonic()
        running.close()
        assert time.monotonic() - closing_s < 5


def test_spans_change_no_bit_of_an_answer(tiny, collector):
    answers = []
    for settings in ({}, {"router.otlp_endpoint": collector.url}):
        with start_cluster(tiny, settings) as cluster:
            options = {"max_tokens": 8, "seed": 1, "logprobs": 2, "prompt_logprobs": 2, "request_id": "same"}
            answers.append(bits(cluster.client.generate("hello", traceparent=TRACEPARENT, **options)))
    assert answers[0] == answers[1]
    assert names(collector.request("same")[1]) == PHASES


@pytest.mark.slow
def test_without_an_endpoint_opentelemetry_is_never_imported(folder):
    code = f"""
import pathlib, sys
from tests.support.scripted import ScriptedCluster
with ScriptedCluster(pathlib.Path({str(folder)!r})) as cluster:
    cluster.client.generate("a", max_tokens=1, traceparent={TRACEPARENT!r})
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
