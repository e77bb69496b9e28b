"""Which blocks of the KV cache each running sequence has. This is all that the scheduler knows of the cache."""

from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.attention.cache.items import Item, key_in
from moesaic.workers.attention.cache.states import NO_STATE, SNAPSHOT_TOKENS, SnapshotLengths, StateRoute, States
from moesaic.workers.models.layers.cache_spec import OWN_STATE_SLOTS, CacheLayout, CacheSpec


class Hit(NamedTuple):
    """A prefix that is in the cache."""

    length: int  # in blocks
    blocks: list[list[int]]  # for each group, the last blocks of the prefix, as far back as the group reads
    snapshot: int  # the slot of the recurrent states after it, or NO_STATE
    shared: int  # how many blocks the first group has. The rest lack their windows or their states.


class Reservation(NamedTuple):
    """The blocks of each pool that are held while a prefix is fetched."""

    found: list[list[int]]  # what the cache already has of it
    empty: list[list[int]]


@dataclass
class _Table:
    """One sequence's blocks in one group, by their place in the sequence."""

    spec: CacheSpec
    pool: BlockPool
    blocks: list[int]
    first: int  # those before it have been left behind by a window, and are no longer the sequence's


class CacheManager:
    """Keeps a table of blocks for each running sequence and each group of layers. It holds no tensors.

    A block can be found by its key only once `commit` has said that it is filled. So a step that fails leaves nothing
    false behind.
    """

    def __init__(self, blocks: int | Sequence[int], layout: CacheLayout | None = None) -> None:
        """`blocks` is the size of each of the layout's pools."""
        self.layout = layout = layout or CacheLayout()
        self.pools = [BlockPool(size) for size in layout.pool_sizes(blocks)]
        self._groups = [(spec, self.pools[layout.pool_of(group)]) for group, spec in enumerate(layout.groups)]
        self._states = States(self.pools[-1]) if layout.has_states else None
        self.capacity = layout.capacity(layout.pool_sizes(blocks))  # for one sequence's tokens, in blocks
        self._tables: dict[int, list[_Table]] = {}  # by sequence id
        self._resume_points: dict[int, Collection[int]] = {}  # likewise: lengths from which a later prompt may go on
        self._updates = array("i")

    @property
    def used_blocks(self) -> int:
        """How full the fullest pool is, expressed in blocks of the first pool."""
        return max(-((pool.free - pool.total) * self.pools[0].total // pool.total) for pool in self.pools)

    def longest_hit(self, keys: Sequence[bytes]) -> Hit:
        """The longest prefix of `keys` from which every group, and the recurrent states, can go on."""
        prefix = self.pools[0].find_prefix(keys)  # in the first group, which keeps every token
        found = [prefix]
        usable = set(range(len(prefix) + 1))
        for group, (spec, pool) in enumerate(self._groups[1:], 1):
            blocks = [pool.find(key_in(group, key)) for key in keys[: len(prefix)]]
            gap = -1  # the last block so far that is not cached
            for length, block in enumerate(blocks, 1):
                if block < 0:
                    gap = length - 1
                if gap >= spec.first_block_needed(length * BLOCK_TOKENS):
                    usable.discard(length)
            found.append(blocks)
        if self._states:
            usable = {length for length in usable if not length or self.pools[-1].find(keys[length - 1]) >= 0}
        length = max(usable)
        snapshot = self.pools[-1].find(keys[length - 1]) if self._states and length else NO_STATE
        firsts = [spec.first_block_needed(length * BLOCK_TOKENS) for spec, _ in self._groups]
        needed = [blocks[first:length] for blocks, first in zip(found, firsts, strict=True)]
        return Hit(length, needed, snapshot, len(prefix))

    def can_admit(self, hit: Hit, length: int) -> bool:
        """Whether a new sequence fits with a spare block for every table, or its prefill would soon be thrown away."""
        wanted = self.layout.sequence_blocks(length)
        for group, blocks in enumerate(hit.blocks):
            wanted[self.layout.pool_of(group)] += len(self._tables) - len(blocks)
        return self._has_free(wanted, self._by_pool(hit))

    def reserve(self, hit: Hit, keys: Sequence[bytes]) -> Reservation | None:
        """Hold what the cache has of a prefix, and room for all that could come, if that much is free."""
        found = self._by_pool(hit)
        found[0] += self.pools[0].find_prefix(keys[hit.length : hit.shared])
        counts = self.layout.sequence_blocks((len(keys) - hit.shared) * BLOCK_TOKENS)
        if self._states:  # a sequence that starts from the snapshot needs its own slots too
            counts[-1] = 1 + OWN_STATE_SLOTS
        if not self._has_free(counts, found):
            return None
        if self._states:
            counts[-1] = 1
        for pool, blocks in zip(self.pools, found, strict=True):
            pool.hold(blocks)
        return Reservation(found, [pool.allocate(count) for pool, count in zip(self.pools, counts, strict=True)])

    def pin(self, hit: Hit) -> Reservation:
        """Keep a prefix in the cache until `settle`."""
        found = self._by_pool(hit)
        for pool, blocks in zip(self.pools, found, strict=True):
            pool.hold(blocks)
        return Reservation(found, [[] for _ in found])

    def settle(self, reservation: Reservation, filled: Mapping[Item, int]) -> None:
        """End a reservation. The blocks that were filled become cached ones."""
        for item, block in filled.items():
            self.pools[item.pool].publish(block, item.key)
        for pool, found, empty in zip(self.pools, *reservation, strict=True):
            pool.release([*found, *empty][::-1])

    def note_used_items(self) -> None:
        """Begin to collect the items that are worth keeping elsewhere. Of a window with a pool of its own, those are
        only the blocks that `_leave_behind` wants, and the last ones.
        """
        for index, pool in enumerate(self.pools):
            pool.used_keys = []
            pool.notes_published = index == 0

    def take_used_items(self) -> list[Item]:
        """The items used since the last call. A prefix's head comes after its tail, once its sequence has ended."""
        items = []
        for index, pool in enumerate(self.pools):
            items += [Item(index, key) for key in pool.used_keys or ()]
            pool.used_keys = []
        return items

    def admit(self, sequence_id: int, hit: Hit, snapshots: SnapshotLengths = None) -> None:
        """Start a sequence's tables with the blocks of its hit."""
        self._tables[sequence_id] = []
        self._resume_points[sequence_id] = [hit.length * BLOCK_TOKENS, *(snapshots or ())]
        for group, ((spec, pool), blocks) in enumerate(zip(self._groups, hit.blocks, strict=True)):
            first = hit.length - len(blocks)
            self._tables[sequence_id].append(_Table(spec, pool, [0] * first, first))
            pool.hold(blocks)
            self._extend(sequence_id, group, blocks)
        if self._states:
            self._states.admit(sequence_id, hit.snapshot, snapshots)

    def route_states(self, chunks: Iterable[tuple[int, ...]]) -> dict[int, StateRoute]:
        """Each chunk's route by sequence id, or nothing if the model has no recurrent layers.

        A chunk is a tuple that begins with the sequence's id, its start and its end.
        """
        return {chunk[0]: self._states.route(*chunk[:3]) for chunk in chunks} if self._states else {}

    def next_snapshot(self, sequence_id: int, start: int, end: int) -> int:
        """The first length after `start` at which the recurrent states are to be kept, or `end` if that is earlier."""
        return min(self._states.next_wanted(sequence_id, start), end) if self._states else end

    def blocks_of(self, sequence_id: int) -> list[Sequence[int]]:
        """For each group, the block at each place. The lists stay the manager's, and grow with the sequence."""
        return [table.blocks for table in self._tables[sequence_id]]

    def allocate(self, sequence_id: int, length: int, end: int) -> int:
        """Make room to compute a sequence of `length` tokens up to `end`, or as far as the free blocks allow.

        Returns how many of its positions have room. A group that keeps every token takes all its blocks at once, so
        that a prefill that has begun can finish. One with a window takes them only as far as a step goes.
        """
        tables = self._tables[sequence_id]
        for group, table in enumerate(tables):
            missing = blocks_for(end if table.spec.window else length) - len(table.blocks)
            self._extend(sequence_id, group, table.pool.allocate(min(missing, table.pool.free)))
        return BLOCK_TOKENS * min([len(table.blocks) for table in tables])

    def allocate_draft(self, sequence_id: int, length: int, tokens: int) -> int:
        """Make room for up to so many drafted tokens after `length` real ones. Returns how many have room.

        It leaves each running sequence a free block, so a draft causes no preemption.
        """
        needed = len(self._groups) * (len(self._tables) + blocks_for(tokens) + 1)
        if all(pool.free >= needed for _, pool in self._groups):
            self.allocate(sequence_id, length + tokens, length + tokens)
        room = BLOCK_TOKENS * min(len(table.blocks) for table in self._tables[sequence_id])
        tokens = max(min(tokens, room - length), 0)
        return self._states.allocate_draft(sequence_id, tokens) if self._states else tokens

    def commit(self, sequence_id: int, start: int, end: int, keys: Sequence[bytes]) -> None:
        """Record that positions `start` to `end` are computed. Full blocks are published, as far as `keys` go.

        Whatever the step has computed past `end` belongs to a rejected draft.
        """
        for group, table in enumerate(self._tables[sequence_id]):
            for index in range(start // BLOCK_TOKENS, min(end // BLOCK_TOKENS, len(keys))):
                table.pool.publish(table.blocks[index], key_in(group, keys[index]))
            if table.spec.window:
                self._leave_behind(table, end, self._resume_points[sequence_id])
        if self._states:
            self._states.commit(sequence_id, end, keys)

    def release(self, sequence_id: int) -> None:
        del self._resume_points[sequence_id]
        for table in reversed(self._tables.pop(sequence_id)):
            # The last is reused first, so that a cached prefix loses its tail before its head.
            table.pool.release(table.blocks[table.first :][::-1])
        if self._states:
            self._states.release(sequence_id)

    def take_updates(self) -> "array[int]":
        """The entries written to tables since the last call. Each is a group, a sequence id, a place and a block."""
        updates = self._updates
        self._updates = array("i")
        return updates

    def _by_pool(self, hit: Hit) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.pools]
        for group, blocks in enumerate(hit.blocks):
            found[self.layout.pool_of(group)] += blocks
        if hit.snapshot != NO_STATE:
            found[-1].append(hit.snapshot)
        return found

    def _has_free(self, counts: Sequence[int], found: Sequence[Sequence[int]]) -> bool:
        return all(count <= pool.free_after(own) for count, pool, own in zip(counts, self.pools, found, strict=True))

    def _leave_behind(self, table: _Table, length: int, resume_points: Collection[int]) -> None:
        """Release the blocks that a window has moved past. The oldest is reused first.

        A window's own pool is small, and one long prompt would flush it. So there the blocks are reused before other
        cached ones, unless a later prompt may need them: at the places of the states' snapshots, or at the end.
        """
        spec = table.spec
        shares_pool = self.layout.shares_pool
        first = spec.first_block_needed(length if shares_pool else length - length % BLOCK_TOKENS)
        for place in range(table.first, first):
            start = place * BLOCK_TOKENS
            points = *resume_points, start - start % SNAPSHOT_TOKENS + SNAPSHOT_TOKENS
            is_wanted = shares_pool or any(
                start < point and spec.first_block_needed(point) <= place for point in points
            )
            table.pool.release([table.blocks[place]], is_wanted)
        table.first = max(table.first, first)

    def _extend(self, sequence_id: int, group: int, blocks: list[int]) -> None:
        table = self._tables[sequence_id][group]
        for place, block in enumerate(blocks, len(table.blocks)):
            self._updates.extend((group, sequence_id, place, block))
        table.blocks += blocks
