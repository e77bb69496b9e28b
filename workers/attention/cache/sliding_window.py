"""A sequence's second table of blocks: for the layers with a window, which free the blocks that it has left behind."""

from collections.abc import Sequence as Keys

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.attention.scheduling.sequence import Sequence

_SUFFIX = b"window"  # both kinds of block are in one pool


class Windows:
    """With a window of 0 there is no such table, and nothing here has any effect."""

    def __init__(self, pool: BlockPool, window: int) -> None:
        self._pool, self._window = pool, window

    def find(self, keys: Keys[bytes]) -> tuple[int, list[int]]:
        """The longest prefix of `keys` from which these layers can go on, and the blocks that they need for it."""
        if not self._window:
            return len(keys), []
        best, run = (0, list[int]()), list[int]()
        for count, key in enumerate(keys, 1):
            run = run + found if (found := self._pool.find([key + _SUFFIX])) else []
            needed = count - self._first_needed(count * BLOCK_TOKENS)
            if len(run := run[max(len(run) - needed, 0) :]) == needed:
                best = count, run
        return best

    def adopt(self, sequence: Sequence, found: list[int]) -> None:
        """The caller holds `found`, and has set `computed`."""
        if self._window:
            sequence.window_freed = sequence.computed // BLOCK_TOKENS - len(found)
            sequence.window_blocks = [0] * sequence.window_freed + found

    def missing(self, sequence: Sequence, end: int) -> int:
        return max(blocks_for(end) - len(sequence.window_blocks), 0) if self._window else 0

    def extend(self, sequence: Sequence, end: int) -> int:
        """Make room up to `end`, or as far as the pool allows, and return how far that is."""
        if not self._window:
            return end
        sequence.window_blocks += self._pool.allocate(min(self.missing(sequence, end), self._pool.free))
        return min(end, len(sequence.window_blocks) * BLOCK_TOKENS)

    def publish(self, sequence: Sequence, index: int, key: bytes) -> None:
        if self._window:
            self._pool.publish(sequence.window_blocks[index], key + _SUFFIX)

    def slide(self, sequence: Sequence) -> None:
        if self._window and (first := self._first_needed(sequence.computed)) > sequence.window_freed:
            # Oldest first, since a later request is likelier to go on from the newest.
            self._pool.release(sequence.window_blocks[sequence.window_freed : first][::-1])
            sequence.window_freed = first

    def release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.window_blocks[sequence.window_freed :])
        sequence.window_blocks, sequence.window_freed = [], 0

    def _first_needed(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // BLOCK_TOKENS
