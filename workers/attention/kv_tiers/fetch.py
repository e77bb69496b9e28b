"""One attempt to fetch a prefix into blocks that are reserved for it."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.attention.cache.items import Item, Lack
from moesaic.workers.attention.cache.manager import Reservation
from moesaic.workers.attention.kv_tiers.block_memory import BlockMemory
from moesaic.workers.attention.kv_tiers.sources import Source
from moesaic.workers.kernels.streams import Mark
from moesaic.workers.models.layers.cache_spec import CacheLayout

logger = logging.getLogger(__name__)

LEAST_PATIENCE_S = 0.1
_ASKING_SHARE = 0.05  # of the time to compute all that is lacking


class Fetch:
    """A thread that asks each source what it has, and reads from the one that saves the most time.

    It can be given up at any moment, even while a read hangs: only its copy into the cache must be waited for.
    """

    def __init__(
        self,
        lack: Lack,
        reservation: Reservation,
        sources: Sequence[Source],
        memory: BlockMemory,
        layout: CacheLayout,
        token_s: float,
    ) -> None:
        """`token_s` is the time that computing a token would take."""
        self.lack = lack
        self.reservation = reservation
        self.filled: dict[Item, int] = {}  # the block of each item that has come
        self.source: Source | None = None  # the one that it is calling, or has read from
        self.has_chosen = threading.Event()
        self.has_ended = threading.Event()
        self._sources = sources
        self._memory = memory
        self._layout = layout
        self._block_s = BLOCK_TOKENS * token_s
        self._length = lack.usable  # that the chosen source offers
        self._last_step = Mark(memory.device)  # on a GPU, it may still write to a block that has just been freed
        self._is_given_up = False
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="fetch blocks", daemon=True).start()

    @property
    def has_found_nothing(self) -> bool:
        return self.has_chosen.is_set() and self._length == self.lack.usable

    @property
    def lacking_s(self) -> float:
        """How long it would take to compute all that is lacking."""
        return (len(self.lack.keys) - self.lack.usable) * self._block_s

    @property
    def _asking_s(self) -> float:
        """The time that each source gets to say what it has."""
        return LEAST_PATIENCE_S + _ASKING_SHARE * self.lacking_s

    def watch(self, backlog_s: float, on_end: Callable[[], None]) -> None:
        """Call `on_end` on another thread, once it has ended or computing would have been faster.

        `backlog_s` is the time to compute what the fetches before it lack.
        """

        def wait() -> None:
            if self.has_chosen.wait(len(self._sources) * self._asking_s):
                self.has_ended.wait(LEAST_PATIENCE_S + backlog_s + (self._length - self.lack.usable) * self._block_s)
            on_end()

        threading.Thread(target=wait, name="watch fetch", daemon=True).start()

    def give_up(self) -> None:
        """Stop the fetch. Once this returns, it no longer changes `filled` or the cache."""
        with self._lock:
            self._is_given_up = True
        for source in self._sources:
            source.close()

    def _run(self) -> None:
        try:
            self._choose()
            self.has_chosen.set()
            if self.source:
                with self.source.tier.readers:
                    self._read(self.source)
        except Exception:
            logger.exception("A fetch of KV blocks has failed")
        self.has_chosen.set()
        self.has_ended.set()

    def _choose(self) -> None:
        best = None
        most_saved_s = 0.0
        for source in self._sources:
            if self._is_given_up or self._length == len(self.lack.keys):
                break
            self.source = source
            length = source.offer(self.lack, self._asking_s)
            if length <= self.lack.usable:
                continue
            size_bytes = sum(self._memory.item_bytes[item.pool] for item in self.lack.items(self._layout, length))
            saved_s = (length - self.lack.usable) * self._block_s - size_bytes * source.tier.byte_s
            if saved_s <= 0:
                source.tier.pass_over()
            elif saved_s > most_saved_s:
                best = source
                most_saved_s = saved_s
                self._length = length
        self.source = best

    def _read(self, source: Source) -> None:
        if self._is_given_up:
            return
        empty = [iter(blocks) for blocks in self.reservation.empty]
        buffer = self._memory.new_buffer()
        self._last_step.wait()
        started_s = time.perf_counter()
        size_bytes = 0
        for item in source.read(self.lack.items(self._layout, self._length), buffer):
            size_bytes += self._memory.item_bytes[item.pool]
            with self._lock:
                if self._is_given_up:
                    break
                block = next(empty[item.pool])
                self._memory.write(item.pool, block, buffer)
                self.filled[item] = block
        if size_bytes:
            source.tier.record(size_bytes, time.perf_counter() - started_s)
