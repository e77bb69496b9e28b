"""The places from which a worker can fetch a prefix, and how fast each has been."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from moesaic.workers.attention.cache.items import Item, Lack
from moesaic.workers.attention.kv_tiers.block_memory import Holder
from moesaic.workers.models.layers.cache_spec import CacheLayout

_READERS = 4
_SMOOTHING = 0.3
_FORGIVENESS = 0.95  # a tier that is judged too slow is no longer measured, so each such verdict weakens the estimate


class Tier:
    """What is known of one kind of source."""

    def __init__(self) -> None:
        self.hit_tokens = 0
        self.read_bytes = 0
        self.byte_s = 0.0  # the time to read a byte. It starts at 0, so that the first fetch is always tried.
        self.readers = threading.Semaphore(_READERS)

    def record(self, size_bytes: int, seconds: float) -> None:
        self.byte_s += _SMOOTHING * (seconds / size_bytes - self.byte_s)

    def pass_over(self) -> None:
        self.byte_s *= _FORGIVENESS


class Source(Protocol):
    """A place that may have a prefix. No method raises: a source that fails simply offers or yields less."""

    tier: Tier

    def offer(self, lack: Lack, timeout_s: float = math.inf) -> int:
        """As `Lack.longest_prefix`. Only a sibling can keep to the timeout."""

    def read(self, items: Sequence[Item], buffer: memoryview) -> Iterator[Item]:
        """Yield each item while the buffer has it, up to the first that is gone."""

    def close(self) -> None:
        """End any call that can be ended. Any thread may call this."""


class LocalSource:
    """A `Source` on this node."""

    def __init__(self, holders: Sequence[Holder], layout: CacheLayout) -> None:
        self.tier = Tier()
        self._holders = holders
        self._layout = layout

    def offer(self, lack: Lack, timeout_s: float = math.inf) -> int:
        return lack.longest_prefix(self._layout, lambda item: any(holder.has(item) for holder in self._holders))

    def read(self, items: Sequence[Item], buffer: memoryview) -> Iterator[Item]:
        for item in items:
            if not any(holder.read(item, buffer) for holder in self._holders):
                return
            yield item

    def close(self) -> None:
        pass
