"""What layers keep between steps, and how the cache's memory is shared out among them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for

OWN_STATE_SLOTS = 2  # a step reads one and writes the other, so that it can be run again
_ROOM_FOR_REUSE = 1.5  # times what the running sequences need of a bounded pool. The rest serves the prefix cache.
_USUAL_TOKENS = 8192  # of a sequence, for dividing a budget before any request is known


@dataclass(frozen=True)
class CacheSpec:
    """One tensor's worth of what a layer caches for each token, and for how long it needs it."""

    shape: tuple[int, ...] = ()  # of an entry
    window: int = 0  # how many tokens one attends to, itself included; 0 for all
    tokens_per_entry: int = 1  # an entry for several tokens lies in the block of the last of them
    is_float32: bool = False  # or else it has the model's dtype
    int8_bytes: int = 0  # of an entry with its scales, if it is rounded to int8 instead

    @classmethod
    def of_recent(cls, elements: int, tokens: int) -> Self:
        """A float32 cache in which a token reads the latest `tokens` entries, its own included.

        The window is rounded up to whole blocks, so that short ones share a group.
        """
        return cls((elements,), window=blocks_for(tokens) * BLOCK_TOKENS, is_float32=True)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def block_entries(self) -> int:
        return -(-BLOCK_TOKENS // self.tokens_per_entry)

    def entry_bytes(self, element_bytes: int) -> int:
        return self.int8_bytes or self.elements * (4 if self.is_float32 else element_bytes)

    def block_bytes(self, element_bytes: int) -> int:
        return self.block_entries * self.entry_bytes(element_bytes)

    def tokens_seen(self, context: float) -> float:
        """How many tokens of a context the next one attends to."""
        return min(context, self.window) if self.window else context

    def first_block_needed(self, position: int) -> int:
        """The earliest of a sequence's blocks that the token at `position` reads."""
        return max(position + 1 - self.window, 0) // BLOCK_TOKENS if self.window else 0

    @property
    def window_blocks(self) -> int:
        """The most blocks that a window spans while it advances by one token, or 0 without a window."""
        return blocks_for(self.window) + 1 if self.window else 0


@dataclass(frozen=True)
class StateSpec:
    """One tensor's worth of what a recurrent layer keeps for a whole sequence. A block of its pool is called a slot."""

    shape: tuple[int, ...]
    is_float32 = True
    int8_bytes = 0

    def block_bytes(self, element_bytes: int) -> int:
        return 4 * math.prod(self.shape)


AnyCache: TypeAlias = CacheSpec | StateSpec


class Place(NamedTuple):
    """Where one of a layer's caches lies."""

    pool: int
    tensor: int  # among the pool's
    group: int  # whose tables say which blocks a sequence has. A state has no table, and gives 0.


class CacheLimits(NamedTuple):
    """The most that a worker's settings let it run."""

    sequences: int
    length: int
    step_tokens: int


@dataclass(frozen=True)
class CacheLayout:
    """A model's caches in groups with equal windows. A sequence has one table of blocks for each group.

    A block holds `BLOCK_TOKENS` tokens in every cache of one group. Groups whose blocks are alike take them from one
    pool. Otherwise each has a pool of its own. Recurrent states have the last pool.
    """

    groups: tuple[CacheSpec, ...] = (CacheSpec(),)  # only their windows matter. The first keeps every token.
    pools: tuple[tuple[AnyCache, ...], ...] = ((),)  # each one's tensors
    places: tuple[tuple[Place, ...], ...] = ()  # for each layer
    shares_pool: bool = True
    has_states: bool = False
    has_lags: bool = False  # whether RoPE's positions can lag behind the tokens' places, as they do after an image

    @classmethod
    def of(cls, layers: Sequence[Sequence[AnyCache]], keeps_every_token: bool = False) -> Self:
        paged = [own for layer in layers for own in layer if isinstance(own, CacheSpec)]
        windows = sorted({own.window for own in paged})
        sizes = [sum(own.window == window for own in paged) for window in windows]
        shares_pool = len({replace(own, window=0) for own in paged}) == 1
        # A shared block has room for the largest group, so groups of unlike sizes would waste memory.
        if keeps_every_token or windows[0] or (shares_pool and max(sizes) - min(sizes) > 1):
            windows = [0]
        has_states = len(paged) < sum(map(len, layers))
        pools: list[list[AnyCache]] = [[] for _ in range((1 if shares_pool else len(windows)) + int(has_states))]
        counts = [0] * len(windows)

        def place(own: AnyCache) -> Place:
            if isinstance(own, StateSpec):
                pools[-1].append(own)
                return Place(len(pools) - 1, len(pools[-1]) - 1, 0)
            group = windows.index(own.window) if own.window in windows else 0
            found = Place(0 if shares_pool else group, counts[group], group)
            counts[group] += 1
            if found.tensor == len(pools[found.pool]):
                pools[found.pool].append(own)
            return found

        places = tuple(tuple(map(place, layer)) for layer in layers)
        groups = tuple(CacheSpec(window=window) for window in windows)
        return cls(groups, tuple(map(tuple, pools)), places, shares_pool, has_states)

    def pool_of(self, group: int) -> int:
        return 0 if self.shares_pool else group

    def pool_sizes(self, blocks: int | Sequence[int]) -> list[int]:
        """The blocks of each pool. A single number stands for every pool."""
        return [blocks] * len(self.pools) if isinstance(blocks, int) else list(blocks)

    @property
    def token_fields(self) -> int:
        """The numbers that a batch has for each token: id, position, slots, any lagging position, and any states."""
        return 2 + len(self.groups) + (1 if self.has_lags else 0) + (3 if self.has_states else 0)

    def block_bytes(self, element_bytes: int) -> list[int]:
        """The size of each pool's blocks, without the padding that a kernel set may add."""
        return [sum(own.block_bytes(element_bytes) for own in pool) for pool in self.pools]

    def sequence_blocks(self, tokens: int) -> list[int]:
        """The blocks of each pool that a sequence of this length needs to go on."""
        counts = [0] * len(self.pools)
        for index, group in enumerate(self.groups):
            counts[self.pool_of(index)] += group.window_blocks or blocks_for(tokens)
        if self.has_states:
            counts[-1] = OWN_STATE_SLOTS
        return counts

    def roomy_blocks(self, limits: CacheLimits) -> list[int]:
        """The size of each pool with which no sequence ever waits for memory."""
        first, *bounded = (limits.sequences * count for count in self.sequence_blocks(limits.length))
        counts = [first, *(math.ceil(_ROOM_FOR_REUSE * count) for count in bounded)]
        for group in range(1, 1 if self.shares_pool else len(self.groups)):
            counts[group] += blocks_for(limits.step_tokens)
        return counts

    def capacity(self, blocks: Sequence[int]) -> int:
        """The blocks that one sequence's tokens can have, in pools of these sizes."""
        return blocks[0] - self.sequence_blocks(0)[0]

    def divide(self, budget_bytes: int, block_bytes: Sequence[int], limits: CacheLimits) -> list[int] | None:
        """The size of each pool under a budget, or None if a sequence of one block would not fit.

        The first pool keeps every token. The others are "bounded": they hold windows or recurrent states, of which a
        sequence needs a fixed amount. They get what they can use, up to half of the budget. They get more than half if
        sequences of a usual length need that and the longest sequence still fits. The first pool gets the rest.
        """
        least = self.sequence_blocks(1)
        spare_bytes = budget_bytes - total_bytes(least, block_bytes)
        if spare_bytes < 0:
            return None
        usual = self.roomy_blocks(limits._replace(length=min(limits.length, _USUAL_TOKENS)))
        wanted = [max(most - count, 0) for most, count in zip(usual, least, strict=True)]
        bounded_bytes = total_bytes(wanted[1:], block_bytes[1:])
        if not bounded_bytes:
            return [least[0] + spare_bytes // block_bytes[0], *least[1:]]
        usual_share_bytes = spare_bytes * bounded_bytes / total_bytes(wanted, block_bytes)
        longest_bytes = (self.sequence_blocks(limits.length)[0] - least[0]) * block_bytes[0]
        granted = min(max(spare_bytes / 2, min(usual_share_bytes, spare_bytes - longest_bytes)) / bounded_bytes, 1)
        shares = self._share_out(granted, wanted[1:], block_bytes[1:], limits)
        bounded = [count + more for count, more in zip(least[1:], shares, strict=True)]
        return [(budget_bytes - total_bytes(bounded, block_bytes[1:])) // block_bytes[0], *bounded]

    def _share_out(
        self, granted: float, wanted: list[int], block_bytes: Sequence[int], limits: CacheLimits
    ) -> list[int]:
        """What each bounded pool gets, if together they have the share `granted` of the memory that they want.

        Beside states, windows first get the blocks for one step's tokens, out of at most half of that memory. In
        proportion to a few large states they would get so few that every prefill went in short steps.
        """
        if granted == 1 or not self.has_states or len(wanted) == 1:
            return [int(granted * count) for count in wanted]
        granted_bytes = granted * total_bytes(wanted, block_bytes)
        step_blocks = min(blocks_for(limits.step_tokens), int(granted_bytes / 2 / sum(block_bytes[:-1])))
        first = [*(min(step_blocks, count) for count in wanted[:-1]), 0]
        rest = [count - taken for count, taken in zip(wanted, first, strict=True)]
        granted = (granted_bytes - total_bytes(first, block_bytes)) / total_bytes(rest, block_bytes)
        return [taken + int(granted * count) for taken, count in zip(first, rest, strict=True)]


def total_bytes(counts: Sequence[int], block_bytes: Sequence[int]) -> int:
    """The memory of so many blocks of each pool."""
    return sum(count * size for count, size in zip(counts, block_bytes, strict=True))
