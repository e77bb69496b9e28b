"""OpenTelemetry spans for requests. This module is imported only if the router has a collector."""

import os
import threading
import time
from collections.abc import Sequence

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from moesaic.protos.version import __version__
from moesaic.router.monitoring.ended_request import EndedRequest
from moesaic.router.monitoring.outcomes import ANSWERED

_PHASES = ("queue", "prefill", "decode")
_OPERATION = "generate_content"  # the GenAI name that covers both chats and completions
_TRACES_PATH = "/v1/traces"
_MAX_QUEUED_SPANS = 8192  # beyond it, the oldest are dropped
_SEND_EVERY_MS = 1000
_CLOSE_TIMEOUT_S = 1


class SpanSender:
    """Makes the spans of requests that have ended. A thread of the SDK sends them, so no caller waits for that."""

    def __init__(self, endpoint: str) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME") or "moesaic"
        resource = Resource.create({SERVICE_NAME: name, SERVICE_VERSION: __version__})
        url = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
        self._exporter: SpanExporter = OTLPSpanExporter(url)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)  # that would wait for the collector
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter, _MAX_QUEUED_SPANS, _SEND_EVERY_MS))
        self._tracer = self._provider.get_tracer("moesaic", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def record(self, request: EndedRequest) -> None:
        now_s = time.monotonic()
        now_ns = time.time_ns()

        def wall_clock_ns(monotonic_s: float) -> int:
            return now_ns - round((now_s - monotonic_s) * 1e9)

        span = self._tracer.start_span(
            f"{_OPERATION} {request.model}" if request.model else _OPERATION,
            self._propagator.extract({"traceparent": request.traceparent}),
            SpanKind.SERVER,
            start_time=wall_clock_ns(request.arrived_s),
        )
        if not span.is_recording():
            return
        span.set_attributes(_attributes(request))
        if request.outcome in ANSWERED:
            span.set_attribute("gen_ai.response.finish_reasons", [request.outcome])
        elif request.outcome != "cancelled":
            span.set_attribute("error.type", request.outcome)
            span.set_status(StatusCode.ERROR)
        parent = set_span_in_context(span)
        for name, start_s, end_s in _phases(request.phase_starts_s, request.generated_s or now_s):
            self._tracer.start_span(name, parent, start_time=wall_clock_ns(start_s)).end(wall_clock_ns(end_s))
        span.end(now_ns)

    def close(self) -> None:
        """Send the spans that are left, if the collector takes them soon. The SDK alone would wait for 30 s."""
        closing = threading.Thread(target=self._provider.shutdown, name="last spans", daemon=True)
        closing.start()
        closing.join(_CLOSE_TIMEOUT_S)
        if closing.is_alive():
            self._exporter.shutdown()  # which ends its retries


def _phases(starts_s: Sequence[float | None], last_end_s: float) -> list[tuple[str, float, float]]:
    """The name, start and end of each phase that was reached."""
    # The start of a prefill is partly measured on the worker's clock, which could put it out of order.
    times_s = sorted([*(start_s for start_s in starts_s if start_s is not None), last_end_s])
    return list(zip(_PHASES, times_s, times_s[1:], strict=False))


def _attributes(request: EndedRequest) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {
        "gen_ai.operation.name": _OPERATION,
        "gen_ai.provider.name": "moesaic",
        "moesaic.request_id": request.request_id,
        "moesaic.outcome": request.outcome,
    }
    if request.tenant:
        attributes["moesaic.tenant"] = request.tenant
    if request.is_forwarded:
        attributes["moesaic.forwarded"] = True
    if request.model:
        attributes |= {
            "gen_ai.response.model": request.model,
            "gen_ai.usage.input_tokens": request.usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": request.usage.cached_tokens,
            "gen_ai.usage.output_tokens": request.usage.completion_tokens,
            "gen_ai.usage.reasoning.output_tokens": request.usage.reasoning_tokens,
        }
    return attributes
