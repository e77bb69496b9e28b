"""What an attention worker and its peers did when, recorded on request."""

import time
from collections.abc import Callable

from moesaic.protos.worker_pb2 import Span


class Timeline:
    """The spans of a trace. Only the engine's thread adds them, in wall-clock time so that workers can be compared."""

    def __init__(self, worker_id: str) -> None:
        self.worker_id = worker_id
        self.is_on = False
        self.micro_batch = 0
        self.also_moved_s: Callable[[], float] = lambda: 0.0  # as `moved_s`, for work that never comes back to Python
        self._moved_s = 0.0
        self._spans: list[Span] = []
        self._busy_since_ns = 0

    @property
    def moved_s(self) -> float:
        """When work last advanced, by the monotonic clock. Any thread may read it."""
        return max(self._moved_s, self.also_moved_s())

    def begin(self, micro_batch: int = 0) -> None:
        self.micro_batch = micro_batch
        self._busy_since_ns = time.time_ns()
        self.note_progress()

    def note_progress(self) -> None:
        self._moved_s = time.monotonic()

    def waited(self, ended_ns: int) -> None:
        """The time since `begin` was a wait, not work."""
        self._busy_since_ns = ended_ns

    def end(self, name: str, layer: int = -1) -> None:
        self.add(self.worker_id, "compute", name, self._busy_since_ns, time.time_ns(), layer, self.micro_batch)

    def add(self, worker: str, track: str, name: str, start_ns: int, end_ns: int, layer: int, micro_batch: int) -> None:
        if self.is_on:
            span = Span(worker=worker, track=track, name=name, layer=layer, micro_batch=micro_batch)
            span.start_ns, span.end_ns = start_ns, end_ns
            self._spans.append(span)

    def take(self) -> list[Span]:
        spans, self._spans = self._spans, []
        return spans
