"""Writing a worker's blocks to one tier, in the background."""

import logging
import threading
from collections import OrderedDict

from moesaic.protos.process.logs import log_warning
from moesaic.workers.attention.cache.items import Item
from moesaic.workers.attention.kv_tiers.block_memory import BlockMemory
from moesaic.workers.attention.kv_tiers.file_store import FileStore

logger = logging.getLogger(__name__)

_MOST_QUEUED = 1 << 17
_PAUSE_AFTER_FAULT_S = 1.0


class Saver:
    """A thread that copies items from the cache to a store, or notes their use if the store has them.

    It holds no block, so the engine never waits for it. A block that is reused before its turn is not saved.
    """

    def __init__(self, memory: BlockMemory, store: FileStore) -> None:
        self.store = store
        self.written_bytes = 0
        self.fault = ""  # why the last write failed, if it did
        self._memory = memory
        self._queue: OrderedDict[Item, None] = OrderedDict()
        self._is_busy = False
        self._changed = threading.Condition()
        self._closed = threading.Event()
        try:
            store.create()
        except OSError as error:
            self._note_fault(error)
        threading.Thread(target=self._loop, name="save blocks", daemon=True).start()

    @property
    def queued(self) -> int:
        with self._changed:
            return len(self._queue) + (1 if self._is_busy else 0)

    def save(self, items: list[Item]) -> None:
        """Queue items for saving. The later an item is in the list, the longer the store keeps it."""
        with self._changed:
            for item in items[: max(_MOST_QUEUED - len(self._queue), 0)]:
                self._queue[item] = None
                self._queue.move_to_end(item)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify()

    def _loop(self) -> None:
        buffer = self._memory.new_buffer()
        while item := self._take():
            try:
                if not self.store.touch(item) and self._memory.read(item, buffer):
                    self.store.write(item, buffer)
                    self.written_bytes += self._memory.item_bytes[item.pool]
                    self.fault = ""
            except OSError as error:
                self._note_fault(error)
                with self._changed:
                    self._queue.clear()
                self._closed.wait(_PAUSE_AFTER_FAULT_S)

    def _take(self) -> Item | None:
        with self._changed:
            self._is_busy = False
            self._changed.wait_for(lambda: self._queue or self._closed.is_set())
            self._is_busy = not self._closed.is_set()
            return self._queue.popitem(last=False)[0] if self._is_busy else None

    def _note_fault(self, error: OSError) -> None:
        fault = f"cannot write to {self.store.path}: {error.strerror}"
        if fault != self.fault:
            log_warning(logger, "KV blocks are not being saved", reason=fault)
        self.fault = fault
