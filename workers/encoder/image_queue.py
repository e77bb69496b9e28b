"""Encoding images one after another, and remembering the latest."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from PIL.Image import Image
from torch import Tensor

from moesaic.protos.admin_pb2 import EncoderStatus
from moesaic.protos.contracts.image_files import read_picture
from moesaic.protos.errors import InvalidRequestError, MoesaicError
from moesaic.protos.worker_pb2 import EncodeRequest

logger = logging.getLogger(__name__)


class _AbandonedError(Exception):
    """Nobody waits for the image any more."""


@dataclass(eq=False)
class Order:
    """One image that callers wait for."""

    key: tuple[str, bytes]
    callers: int = 0
    rows: Future[memoryview] = field(default_factory=Future)


class ImageQueue:
    """A queue that encodes each image alone, so no other can change its bits. Any thread may call the methods."""

    def __init__(self, cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes
        self._lock = threading.Lock()
        self._counts = EncoderStatus()
        self._cached: OrderedDict[tuple[str, bytes], memoryview] = OrderedDict()
        self._orders: dict[tuple[str, bytes], Order] = {}  # that have callers
        self._thread = ThreadPoolExecutor(1, "encode")
        self._current: Order | None = None
        self._busy_s = 0.0
        self._moved_s = 0.0  # when the current image began its latest layer

    @property
    def stalled_s(self) -> float:
        return time.monotonic() - self._moved_s if self._current else 0.0

    def measure(self) -> tuple[EncoderStatus, float]:
        """Its counts, and the seconds that it has spent encoding."""
        with self._lock:
            status = EncoderStatus(open_images=len(self._orders))
            status.MergeFrom(self._counts)
            return status, self._busy_s + self.stalled_s

    def open(self, request: EncodeRequest, encode: Callable[[Image], Tensor]) -> Order:
        """Ask for an image's rows. `leave` must follow."""
        key = request.cache_owner, request.image.digest
        with self._lock:
            if key in self._orders or key in self._cached:
                self._counts.cache_hits += 1
            if not (order := self._orders.get(key)):
                order = self._orders[key] = Order(key)
                if key in self._cached:
                    self._cached.move_to_end(key)
                    order.rows.set_result(self._cached[key])
                else:
                    self._thread.submit(self._run, order, request, encode)
            order.callers += 1
        return order

    def leave(self, order: Order) -> None:
        with self._lock:
            order.callers -= 1
            if not order.callers:
                del self._orders[order.key]

    def note_layer(self) -> None:
        """For the tower to call between its layers. It raises once the current image's callers have all left."""
        with self._lock:
            self._count_time()
            if self._current and not self._current.callers:
                raise _AbandonedError

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run(self, order: Order, request: EncodeRequest, encode: Callable[[Image], Tensor]) -> None:
        with self._lock:
            self._moved_s = time.monotonic()
            self._current = order
        order.rows.set_running_or_notify_cancel()
        try:
            self.note_layer()
            rows = encode(read_picture(request.image.data))
            tokens = len(request.image.run_starts) * request.image.run_tokens
            if len(rows) != tokens:
                raise MoesaicError(f"the vision tower makes {len(rows)} rows of it, for {tokens} placeholders")
            order.rows.set_result(self._remember(order, rows.view(torch.uint8).flatten().numpy().data))
        except Exception as error:
            if not isinstance(error, _AbandonedError | InvalidRequestError):
                logger.exception("An image could not be encoded")
            order.rows.set_exception(_without_traceback(error))
        with self._lock:
            self._count_time()
            self._current = None

    def _remember(self, order: Order, rows: memoryview) -> memoryview:
        with self._lock:
            self._counts.images += 1
            self._cached[order.key] = rows
            excess_bytes = sum(map(len, self._cached.values())) - self._cache_bytes
            while excess_bytes > 0:
                excess_bytes -= len(self._cached.popitem(last=False)[1])
        return rows

    def _count_time(self) -> None:
        self._busy_s += self.stalled_s
        self._moved_s = time.monotonic()


def _without_traceback(error: Exception) -> MoesaicError:
    """A traceback would keep the tower's tensors alive."""
    kind = InvalidRequestError if isinstance(error, InvalidRequestError) else MoesaicError
    return kind(str(error) or type(error).__name__)
