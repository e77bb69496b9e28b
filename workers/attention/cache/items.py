"""The pieces in which a cached prefix is stored or sent, and which of them a sequence needs in order to go on."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.models.layers.cache_spec import CacheLayout


class Item(NamedTuple):
    """One block of one group of layers, or one snapshot of the recurrent states."""

    pool: int
    key: bytes


def key_in(group: int, key: bytes) -> bytes:
    """A block's key within one group. All groups may share one pool, so their keys must differ."""
    return key + bytes(group)


class Lack(NamedTuple):
    """What a worker lacks of a sequence. Lengths are in blocks."""

    keys: Sequence[bytes]  # of all the blocks that it could use
    usable: int  # the length from which it could go on now
    shared: int  # the length that it has in the first group, which keeps every token

    def longest_prefix(self, layout: CacheLayout, has: Callable[[Item], bool]) -> int:
        """The length from which it could go on with the items of one other place."""
        end = self.shared
        while end < len(self.keys) and has(Item(0, self.keys[end])):
            end += 1
        has = cache(has)  # neighbouring lengths share most of a window
        lengths = range(end, self.usable, -1)
        return next((own for own in lengths if all(map(has, self._items_at(layout, own)))), self.usable)

    def items(self, layout: CacheLayout, length: int) -> list[Item]:
        """All that it must fetch to go on from that length."""
        return [*(Item(0, key) for key in self.keys[self.shared : length]), *self._items_at(layout, length)]

    def _items_at(self, layout: CacheLayout, length: int) -> Iterator[Item]:
        """The states after so many blocks, and the blocks that the windows reach back to."""
        if layout.has_states:
            yield Item(len(layout.pools) - 1, self.keys[length - 1])
        for group, spec in enumerate(layout.groups[1:], 1):
            for place in reversed(range(spec.first_block_needed(length * BLOCK_TOKENS), length)):
                yield Item(layout.pool_of(group), key_in(group, self.keys[place]))
