"""What layers keep in the KV cache, and how the cache's blocks are shared out among them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class CacheSpec:
    """What one layer caches for each token, and for how long it needs it."""

    shape: tuple[int, ...] = ()
    window: int = 0  # how many tokens one attends to, itself included; 0 for all

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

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
class CacheLayout:
    """A model's layers in groups with equal cache specs. A sequence has one table of blocks for each group.

    All groups take blocks from one pool. A block holds `BLOCK_TOKENS` tokens for every layer of one group.
    """

    groups: tuple[CacheSpec, ...] = (CacheSpec(),)  # the first keeps every token
    group_of_layer: tuple[int, ...] = (0,)

    @classmethod
    def of(cls, layers: Sequence[CacheSpec]) -> Self:
        """A block has room for the largest group, so groups of unlike sizes would waste memory. In that case, and if
        every layer has a window, all layers form one group that keeps every token.
        """
        groups = sorted(set(layers), key=lambda spec: spec.window)
        sizes = [layers.count(group) for group in groups]
        if groups[0].window or max(sizes) - min(sizes) > 1:
            return cls((replace(groups[0], window=0),), (0,) * len(layers))
        return cls(tuple(groups), tuple(map(groups.index, layers)))

    @property
    def layers_per_block(self) -> int:
        return max(map(self.group_of_layer.count, range(len(self.groups))))

    @property
    def block_elements(self) -> int:
        return self.layers_per_block * BLOCK_TOKENS * self.groups[0].elements

    @property
    def reserved_blocks(self) -> int:
        """The blocks that a sequence needs beside those of the first group, however long it is."""
        return sum(group.window_blocks for group in self.groups)

    def sequence_blocks(self, tokens: int) -> int:
        """The blocks that a sequence of this length needs to go on."""
        return blocks_for(tokens) + self.reserved_blocks

    def place_in_block(self, layer: int) -> int:
        """The layer's number within its group."""
        return self.group_of_layer[:layer].count(self.group_of_layer[layer])
