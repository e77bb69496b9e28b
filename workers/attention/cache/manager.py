"""Which blocks of the KV cache each running sequence has. This is all that the scheduler knows of the cache."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheSpec


class Hit(NamedTuple):
    """A prefix that is in the cache."""

    length: int  # in blocks
    blocks: list[list[int]]  # for each group, the last blocks of the prefix, as far back as the group reads


@dataclass
class _Table:
    """One sequence's blocks in one group, by their place in the sequence."""

    spec: CacheSpec
    blocks: list[int]
    first: int  # those before it have been left behind by a window, and are no longer the sequence's


class CacheManager:
    """Keeps a table of blocks for each running sequence and each group of layers. It holds no tensors.

    A block can be found by its key only once `commit` has said that it is filled. So a step that fails leaves nothing
    false behind.
    """

    def __init__(self, blocks: int, layout: CacheLayout | None = None) -> None:
        layout = layout or CacheLayout()
        self.capacity = blocks - layout.reserved_blocks  # for one sequence's tokens, in blocks
        self._groups = layout.groups
        self._pool = BlockPool(blocks)
        self._tables: dict[int, list[_Table]] = {}  # by sequence id
        self._updates = array("i")

    @property
    def used_blocks(self) -> int:
        return self._pool.total - self._pool.free

    def longest_hit(self, keys: Sequence[bytes]) -> Hit:
        """The longest prefix of `keys` from which every group can go on."""
        prefix = self._pool.find_prefix(keys)  # in the first group, which keeps every token
        found = [prefix]
        usable = set(range(len(prefix) + 1))
        for group, spec in enumerate(self._groups[1:], 1):
            blocks = [self._pool.find(_key_in(group, key)) for key in keys[: len(prefix)]]
            gap = -1  # the last block so far that is not cached
            for length, block in enumerate(blocks, 1):
                if block < 0:
                    gap = length - 1
                if gap >= spec.first_block_needed(length * BLOCK_TOKENS):
                    usable.discard(length)
            found.append(blocks)
        length = max(usable)
        firsts = [spec.first_block_needed(length * BLOCK_TOKENS) for spec in self._groups]
        return Hit(length, [blocks[first:length] for blocks, first in zip(found, firsts, strict=True)])

    def can_admit(self, hit: Hit, length: int) -> bool:
        """Whether a new sequence fits with a spare block for every table, or its prefill would soon be thrown away."""
        wanted = sum(spec.window_blocks or blocks_for(length) for spec in self._groups)
        found = [block for blocks in hit.blocks for block in blocks]
        spare = len(self._tables) * len(self._groups)
        return wanted - len(found) + spare <= self._pool.free_after(found)

    def admit(self, sequence_id: int, hit: Hit) -> None:
        """Start a sequence's tables with the blocks of its hit."""
        self._tables[sequence_id] = []
        for group, (spec, blocks) in enumerate(zip(self._groups, hit.blocks, strict=True)):
            first = hit.length - len(blocks)
            self._tables[sequence_id].append(_Table(spec, [0] * first, first))
            self._pool.hold(blocks)
            self._extend(sequence_id, group, blocks)

    def allocate(self, sequence_id: int, length: int, end: int) -> int:
        """Make room to compute a sequence of `length` tokens up to `end`, or as far as the free blocks allow.

        Returns how many of its positions have room. A group that keeps every token takes all its blocks at once, so
        that a prefill that has begun can finish. One with a window takes them only as far as a step goes.
        """
        tables = self._tables[sequence_id]
        for group, table in enumerate(tables):
            missing = blocks_for(end if table.spec.window else length) - len(table.blocks)
            self._extend(sequence_id, group, self._pool.allocate(min(missing, self._pool.free)))
        return BLOCK_TOKENS * min([len(table.blocks) for table in tables])

    def commit(self, sequence_id: int, start: int, end: int, keys: Sequence[bytes]) -> None:
        """Record that positions `start` to `end` are computed. Full blocks are published, as far as `keys` go."""
        for group, table in enumerate(self._tables[sequence_id]):
            for index in range(start // BLOCK_TOKENS, min(end // BLOCK_TOKENS, len(keys))):
                self._pool.publish(table.blocks[index], _key_in(group, keys[index]))
            first = table.spec.first_block_needed(end)
            if first > table.first:
                # The oldest is reused first, since a later request is likelier to go on from the newest.
                self._pool.release(table.blocks[table.first : first])
                table.first = first

    def release(self, sequence_id: int) -> None:
        for table in reversed(self._tables.pop(sequence_id)):
            # The last is reused first, so that a cached prefix loses its tail before its head.
            self._pool.release(table.blocks[table.first :][::-1])

    def take_updates(self) -> "array[int]":
        """The entries written to tables since the last call. Each is a group, a sequence id, a place and a block."""
        updates = self._updates
        self._updates = array("i")
        return updates

    def _extend(self, sequence_id: int, group: int, blocks: list[int]) -> None:
        table = self._tables[sequence_id][group]
        for place, block in enumerate(blocks, len(table.blocks)):
            self._updates.extend((group, sequence_id, place, block))
        table.blocks += blocks


def _key_in(group: int, key: bytes) -> bytes:
    """All groups' blocks are in one pool, so their keys must differ."""
    return key + bytes(group)
