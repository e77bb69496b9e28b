"""Keeping memory ready for a context that may arrive.

A CPU's KV cache gets its pages only as it fills. On a virtual machine whose host lends memory on demand, the first
touch of a page can take several times as long as fetching what goes into it.
"""

import math
import threading
import time
from collections.abc import Sequence

from torch import Tensor

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.kernels.memory import populate

READY_TOKENS = 8192
_MOST_READY_BYTES = 512 << 20
_BLOCKS_AT_ONCE = 16
QUIET_S = 1.0  # a worker that has just handed its streams over is still busy sending their contexts


class Headroom:
    """While the worker is idle, a thread gets the pages of the next blocks that have never been used."""

    def __init__(self, tensors: Sequence[Tensor], pool: BlockPool) -> None:
        """`tensors` are the pool's, as [any, blocks, bytes]."""
        self._rows = [row for tensor in tensors for row in tensor]
        self._pool = pool
        self._blocks = min(blocks_for(READY_TOKENS), _MOST_READY_BYTES // sum(row[0].nbytes for row in self._rows))
        self._busy_s = -math.inf  # when it last had work, or infinity while it has some
        self._is_closed = threading.Event()
        self._has_work = threading.Event()
        self._has_work.set()
        self._thread = threading.Thread(target=self._run, name="ready blocks", daemon=True)
        self._thread.start()

    def note_step(self, is_idle: bool) -> None:
        self._busy_s = min(self._busy_s, time.monotonic()) if is_idle else math.inf
        if is_idle:
            self._has_work.set()

    def close(self) -> None:
        self._is_closed.set()
        self._has_work.set()
        self._thread.join()

    @property
    def _is_quiet(self) -> bool:
        return time.monotonic() >= self._busy_s + QUIET_S

    def _run(self) -> None:
        uses = self._pool.uses
        used = ready = 0  # a pool gives out new blocks in order
        while not self._is_closed.is_set():
            self._has_work.wait()
            self._has_work.clear()
            self._is_closed.wait(0 if self._is_quiet else QUIET_S)
            while used < len(uses) and uses[used]:
                used += 1
            ready = max(ready, used)
            end = min(used + self._blocks, len(uses))
            while ready < end and self._is_quiet and not self._is_closed.is_set():
                start, ready = ready, min(ready + _BLOCKS_AT_ONCE, end)
                for row in self._rows:
                    populate(row[start:ready])
