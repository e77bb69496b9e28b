"""Telling when a peer has been silent, or a task has stood still, for too long."""

from collections.abc import Hashable

_progress = 0


def heartbeat_interval_s(peer_timeout_s: float) -> float:
    """How often to show a sign of life, so that several must go missing before a peer gives up."""
    return min(1.0, peer_timeout_s / 5)


class SilenceTimer:
    """Measures the time since a peer's last sign of life.

    Its owner waits `tick_s`, calls `tick`, and repeats. Counting ticks instead of reading a clock means that a pause of
    this process is not held against the peer. Another thread may call `hear`.
    """

    def __init__(self, limit_s: float, tick_s: float | None = None) -> None:
        self.limit_s = limit_s
        self.tick_s = tick_s or heartbeat_interval_s(limit_s)
        self._ticks = 0
        self._ticks_when_heard = 0
        self._progress: Hashable = None

    @property
    def silent_s(self) -> float:
        return (self._ticks - self._ticks_when_heard) * self.tick_s

    @property
    def has_expired(self) -> bool:
        return self.silent_s > self.limit_s

    def tick(self) -> None:
        self._ticks += 1

    def hear(self) -> None:
        self._ticks_when_heard = self._ticks

    def note_progress(self, progress: Hashable) -> None:
        """Record a reading of a counter, which is a sign of life if it differs from the last one."""
        if progress != self._progress:
            self._progress = progress
            self.hear()


def note_progress() -> None:
    """Note that a piece of a load is done, so that it does not seem to hang. Serving a request does not count."""
    global _progress
    _progress += 1


def progress_count() -> int:
    """Only a change in it has a meaning, so it does no harm if two threads' pieces count as one."""
    return _progress
