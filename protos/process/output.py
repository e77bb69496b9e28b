"""Output that never blocks its caller and never raises, whatever happens to the disk, the pipe or the reader."""

import atexit
import io
import os
import select
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_QUEUED_BYTES = 1 << 20
_RETRY_S = 1.0
_DRAIN_TIMEOUT_S = 2.0


class QueuedOutput(io.RawIOBase):
    """A thread writes the lines from a bounded queue. Lines that do not fit, or cannot be written, are dropped."""

    def __init__(
        self,
        target: int | Path,
        describe_gap: Callable[[int, str], bytes],
        on_failure: Callable[[str], object] = lambda reason: None,
    ) -> None:
        """`target` is a descriptor, or a file to append to. `describe_gap(lines, reason)` gives the line that stands
        in for the dropped ones. `on_failure(reason)` is called when writes begin to fail.
        """
        self._target = target
        self._describe_gap = describe_gap
        self._on_failure = on_failure
        self._changed = threading.Condition()
        self._queue: list[bytes] = []
        self._queued_bytes = 0
        self._overflowed_lines = 0
        self._is_writing = False
        self._failure = ""  # of the last write
        self._is_line_cut = False  # by a write that failed half way
        threading.Thread(target=self._run, name="output", daemon=True).start()
        atexit.register(self.drain)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return isinstance(self._target, int) and os.isatty(self._target)

    def fileno(self) -> int:
        return self._target if isinstance(self._target, int) else super().fileno()

    def close(self) -> None:
        """Do nothing, since several streams share this output."""

    def write(self, data: Any) -> int:
        lines = bytes(data)
        with self._changed:
            if self._queued_bytes < MAX_QUEUED_BYTES:
                self._queue.append(lines)
                self._queued_bytes += len(lines)
                self._changed.notify_all()
            else:
                self._overflowed_lines += lines.count(b"\n")
        return len(lines)

    def drain(self) -> None:
        """Before the process ends: wait a little for the queue to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue and not self._is_writing, _DRAIN_TIMEOUT_S)

    def _run(self) -> None:
        dropped_lines = 0
        reason = ""
        while True:
            batch, overflowed_lines = self._take(timeout_s=_RETRY_S if dropped_lines else None)
            for lines in batch:
                if not self._try_write(lines):
                    dropped_lines += lines.count(b"\n")
                    reason = self._failure
            if overflowed_lines:
                dropped_lines += overflowed_lines
                reason = "they came faster than they were read"
            if dropped_lines and self._try_write(self._describe_gap(dropped_lines, reason)):
                dropped_lines = 0

    def _take(self, timeout_s: float | None) -> tuple[list[bytes], int]:
        """All that is queued, and the number of lines after it that found no room."""
        with self._changed:
            self._is_writing = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue, timeout_s)
            taken = self._queue, self._overflowed_lines
            self._queue = []
            self._queued_bytes = self._overflowed_lines = 0
            self._is_writing = True
            return taken

    def _try_write(self, lines: bytes) -> bool:
        left = b"\n" + lines if self._is_line_cut else lines
        try:
            if isinstance(self._target, Path):  # opening a named pipe waits for its reader
                self._target = os.open(self._target, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            while left:
                try:
                    left = left[os.write(self._target, left) :]
                    self._is_line_cut = bool(left)
                except BlockingIOError:  # a program that shares the terminal has made it non-blocking
                    select.select([], [self._target], [])
        except OSError as error:
            had_failed = bool(self._failure)
            self._failure = error.strerror or str(error)
            if not had_failed:
                self._on_failure(self._failure)
            return False
        self._failure = ""
        return True
