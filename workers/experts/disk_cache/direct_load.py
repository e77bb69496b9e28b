"""A load that runs in native code, with the methods of a `Future` that the tiers use."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moesaic.workers.kernels._native import Read


class DirectLoad:
    """A read of a trusted file straight into its slot. If it fails, the load that `retry` starts takes its place.

    Only one thread may use it.
    """

    def __init__(self, read: Read, size_bytes: int, retry: Callable[[], Future[int]]) -> None:
        self._read = read
        self._size_bytes = size_bytes
        self._retry = retry
        self._retried: Future[int] | None = None

    def cancel(self) -> bool:
        return self._read.cancel() or (self._read.failed() and self._second_try().cancel())

    def cancelled(self) -> bool:
        return self._retried.cancelled() if self._retried else self._read.cancelled()

    def done(self) -> bool:
        return self._read.done() and (not self._read.failed() or self._second_try().done())

    def exception(self) -> BaseException | None:
        if not self._read.done():
            self._read.wait()
        if self._read.cancelled():
            raise CancelledError
        return self._second_try().exception() if self._read.failed() else None

    def result(self) -> int:
        self.exception()
        return self._retried.result() if self._retried else self._size_bytes

    def _second_try(self) -> Future[int]:
        self._retried = self._retried or self._retry()
        return self._retried
