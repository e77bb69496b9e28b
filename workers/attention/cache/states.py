"""Which slots hold the running sequences' recurrent states, and which hold snapshots for the prefix cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.models.layers.cache_spec import OWN_STATE_SLOTS

NO_STATE = -1  # in place of the slot of a sequence that has no token yet
SNAPSHOT_TOKENS = 4096  # a snapshot is taken at every multiple of this, if a slot is free


@dataclass(frozen=True)
class StateRoute:
    """The slots through which a sequence's state goes in one chunk."""

    start: int
    end: int
    source: int  # the state before the chunk, which no step of this chunk changes
    target: int  # for the state after each token, but for those below
    snapshots: dict[int, int]  # the slot for the state after so many tokens

    @property
    def last(self) -> int:
        return self.snapshots.get(self.end, self.target)


SnapshotLengths: TypeAlias = Collection[int] | None  # beside the regular ones; None for no snapshots at all


@dataclass
class _Holdings:
    own: list[int]
    current: int  # as of the last commit. It is one of `own`, a snapshot that the sequence holds, or NO_STATE.
    wanted: SnapshotLengths
    planned: list[StateRoute] = field(default_factory=list)  # a step may be planned while the one before it runs
    for_draft: list[int] = field(default_factory=list)  # slots for the next chunk's states before each drafted token

    def wants(self, length: int) -> bool:
        return self.wanted is not None and (length in self.wanted or length % SNAPSHOT_TOKENS == 0)


class States:
    """A state cannot be rolled back, so a chunk reads one slot and writes another, and a commit swaps the two.

    A snapshot is written by the step that passes its position. After the commit it never changes, so any number of
    sequences can start from it without a copy. A draft may be rejected at any token, so each of its tokens gets a
    snapshot too, which is never published unless that length is wanted anyway.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._holdings: dict[int, _Holdings] = {}  # by sequence id

    def admit(self, sequence_id: int, snapshot: int, wanted: SnapshotLengths) -> None:
        self._pool.hold([snapshot] if snapshot != NO_STATE else [])
        self._holdings[sequence_id] = _Holdings(self._pool.allocate(OWN_STATE_SLOTS), snapshot, wanted)

    def allocate_draft(self, sequence_id: int, tokens: int) -> int:
        """Take a slot for each drafted token, and return how many got one. The sequence's next chunk must decode."""
        held = self._holdings[sequence_id]
        if held.planned:  # its next token is already under way
            return 0
        held.for_draft += self._pool.allocate(min(tokens - len(held.for_draft), self._pool.free))
        return min(tokens, len(held.for_draft))

    def next_wanted(self, sequence_id: int, start: int) -> int:
        regular = start - start % SNAPSHOT_TOKENS + SNAPSHOT_TOKENS
        return min([regular, *(length for length in self._holdings[sequence_id].wanted or () if length > start)])

    def route(self, sequence_id: int, start: int, end: int) -> StateRoute:
        """Choose a chunk's slots. The same chunk gets the same route until it is committed."""
        held = self._holdings[sequence_id]
        if held.planned and held.planned[-1].start == start:
            if held.planned[-1].end == end:
                return held.planned[-1]
            self._pool.release(held.planned.pop().snapshots.values())
        source = held.planned[-1].last if held.planned else held.current
        lengths = []
        if held.wanted is not None:
            regular = range(start - start % SNAPSHOT_TOKENS + SNAPSHOT_TOKENS, end + 1, SNAPSHOT_TOKENS)
            lengths = sorted({*regular, *(length for length in held.wanted if start < length <= end)}, reverse=True)
        snapshots = {length: held.for_draft.pop() for length in range(start + 1, end)[: len(held.for_draft)]}
        self._pool.release(held.for_draft)
        held.for_draft = []
        lengths = [length for length in lengths if length not in snapshots]
        snapshots.update(zip(lengths, self._pool.allocate(min(len(lengths), self._pool.free)), strict=False))
        target = next(slot for slot in held.own if slot != source)
        held.planned.append(StateRoute(start, end, source, target, snapshots))
        return held.planned[-1]

    def commit(self, sequence_id: int, end: int, keys: Sequence[bytes]) -> None:
        """Record that the earliest chunk that has a route is computed, and that it holds up to `end`."""
        held = self._holdings[sequence_id]
        route = held.planned.pop(0)
        self._release_current(held)
        held.current = route.snapshots.get(end, route.target)
        for length, slot in sorted(route.snapshots.items()):
            if length <= end and held.wants(length):
                self._pool.publish(slot, keys[length // BLOCK_TOKENS - 1])
            if slot != held.current:
                self._pool.release([slot])

    def release(self, sequence_id: int) -> None:
        held = self._holdings.pop(sequence_id)
        self._release_current(held)
        planned = [slot for route in held.planned for slot in route.snapshots.values()]
        self._pool.release([*held.own, *held.for_draft, *planned])

    def _release_current(self, held: _Holdings) -> None:
        if held.current not in (NO_STATE, *held.own):
            self._pool.release([held.current])
