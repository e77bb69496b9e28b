"""Collecting a few steps' spans from the workers, as a timeline that Perfetto opens."""

import asyncio
import contextlib
import json
from collections.abc import Iterable

from moesaic.protos.errors import InvalidRequestError, UnavailableError
from moesaic.protos.worker_pb2 import Span
from moesaic.router.dispatch.worker_stream import WorkerStream

MAX_STEPS = 100
MAX_WAIT_S = 600


async def trace(streams: list[WorkerStream], steps: int, wait_s: float) -> str:
    if not (1 <= steps <= MAX_STEPS and 0 < wait_s <= MAX_WAIT_S):
        raise InvalidRequestError(f"a trace takes 1 to {MAX_STEPS} steps, and waits for up to {MAX_WAIT_S} s")
    recordings = {stream: asyncio.Queue[Iterable[Span]]() for stream in streams}
    spans: list[Span] = []

    async def collect(recording: asyncio.Queue[Iterable[Span]]) -> None:
        for _ in range(steps):
            spans.extend(await recording.get())

    try:
        for stream, recording in recordings.items():
            stream.trace(steps, recording.put_nowait)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(collect, recordings.values())), wait_s)
    finally:
        for stream in streams:
            stream.trace(0, None)
    if not spans:
        raise UnavailableError(f"no step ended within {wait_s:g} s: send requests while tracing")
    return await asyncio.to_thread(trace_json, spans)


def trace_json(spans: list[Span]) -> str:
    origin_ns = min(span.start_ns for span in spans)
    workers = sorted({span.worker for span in spans})
    tracks = sorted({(span.worker, span.track) for span in spans})
    ids = {track: {"pid": workers.index(track[0]) + 1, "tid": index + 1} for index, track in enumerate(tracks)}
    events: list[dict[str, object]] = []
    for (worker, track), track_ids in ids.items():
        events += [
            {"ph": "M", "name": f"{kind}_name", "args": {"name": name}, **track_ids}
            for kind, name in (("process", worker), ("thread", track))
        ]
    # A merged pass is reported by each of its callers.
    for span in {(span.worker, span.track, span.start_ns): span for span in spans}.values():
        times = {"ts": (span.start_ns - origin_ns) / 1000, "dur": (span.end_ns - span.start_ns) / 1000}
        details = {"layer": span.layer, "micro_batch": span.micro_batch} if span.layer >= 0 else {}
        events.append({"ph": "X", "name": span.name, "args": details, **times, **ids[span.worker, span.track]})
    return json.dumps({"traceEvents": events})
