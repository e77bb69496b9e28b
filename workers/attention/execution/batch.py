"""A step's chunks as the arrays that the decoder reads."""

from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.attention.images.inputs import HostImageRows, lagging_positions
from moesaic.workers.attention.scheduling.step import Chunk, StepPlan
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.decoder import Batch, Stores
from moesaic.workers.models.layers.cache_spec import CacheLayout

Indices: TypeAlias = NDArray[np.int32]


def part_bounds(tokens: int, count: int) -> list[tuple[int, int]]:
    """Where each of `count` micro-batches of equal size begins and ends."""
    return list(pairwise(tokens * index // count for index in range(count + 1)))


@dataclass(frozen=True)
class HostBatch:
    """A `Batch` before it goes to the device. `Batch` and `Paging` document the fields."""

    tokens: Indices  # [CacheLayout.token_fields, T], as `Batch.of` takes them
    starts: Indices
    sequence_ids: Indices
    wanted: Indices
    has_states: bool = False
    images: HostImageRows | None = None  # if so, no recording can run it

    @classmethod
    def of(cls, plan: StepPlan, tables: Indices, has_states: bool = False, has_lags: bool = False) -> Self:
        """The batch for a plan. `tables` must already have the plan's updates."""
        fields = np.fromiter(chain.from_iterable(plan.chunks), np.int32, len(Chunk._fields) * len(plan.chunks))
        sequence_ids, first_positions, ends, first_logits, _ = fields.reshape(len(plan.chunks), -1).T.copy()
        lengths = ends - first_positions
        starts = np.zeros(len(lengths) + 1, np.int32)
        lengths.cumsum(out=starts[1:])
        positions = np.arange(starts[-1], dtype=np.int32) + (first_positions - starts[:-1]).repeat(lengths)
        places, offsets = np.divmod(positions, BLOCK_TOKENS)
        slots = tables[:, sequence_ids.repeat(lengths), places] * BLOCK_TOKENS + offsets
        wanted = (positions >= first_logits.repeat(lengths)).nonzero()[0].astype(np.int32)
        states = _state_slots(plan, starts) if has_states else ()
        lagging = [lagging_positions(plan, positions)] if has_lags else []
        tokens = np.array([np.asarray(plan.token_ids), positions, *slots, *lagging, *states])
        return cls(tokens, starts, sequence_ids, wanted, has_states, HostImageRows.of(plan))

    @classmethod
    def blank(cls, size: int, layout: CacheLayout) -> Self:
        """A batch of zeros with a sequence for each token, which uses only the first block of each pool."""
        counting = np.arange(size + 1, dtype=np.int32)
        tokens = np.zeros((layout.token_fields, size), np.int32)
        return cls(tokens, counting, np.zeros(size, np.int32), counting[:-1], layout.has_states)

    @property
    def size(self) -> int:
        """The number of tokens."""
        return int(self.tokens.shape[1])

    @property
    def sequences(self) -> int:
        return len(self.sequence_ids)

    @property
    def is_decode(self) -> bool:
        """Whether the logits of every token are wanted, as they are of a sequence's last token and of its draft."""
        return self.size == len(self.wanted)

    def cut(self, count: int) -> list["HostBatch"]:
        """Micro-batches of equal size. Each layer runs them in order, so one finds the keys and values that an earlier
        one wrote.
        """
        count = min(count, self.size)
        return [self] if count == 1 else [self._part(*bounds) for bounds in part_bounds(self.size, count)]

    def padded(self, size: int) -> Indices:
        """A batch of `size` tokens and as many sequences, as one array: tokens, starts, sequence ids, and its own size.

        A further token is a sequence that repeats the last token. So it uses no other expert, and writes the same bits.
        Any further sequences are empty.
        """
        tokens = self.tokens.take(np.minimum(np.arange(size), self.size - 1), axis=1)
        if self.has_states:
            tokens[-1, self.size :] = np.arange(1, size - self.size + 1)
        starts = np.minimum(np.arange(size - self.sequences) + self.size + 1, size)
        sequence_ids = self.sequence_ids.take(np.minimum(np.arange(size), self.sequences - 1))
        return np.concatenate([tokens.ravel(), self.starts, starts, sequence_ids, [self.size]], dtype=np.int32)

    def to_device(self, stores: Stores) -> Batch:
        arrays = self.tokens, self.starts, self.sequence_ids, self.wanted
        joined = upload(np.concatenate([array.ravel() for array in arrays]), stores.tables.device)
        tokens, starts, sequence_ids, wanted = joined.split_with_sizes([array.size for array in arrays])
        images = self.images.to_device(joined.device) if self.images else None
        return Batch.of(tokens.view(self.tokens.shape), starts, sequence_ids, wanted, stores, images)

    def _part(self, begin: int, end: int) -> "HostBatch":
        first = self.starts.searchsorted(begin, side="right") - 1
        last = self.starts.searchsorted(end)
        return HostBatch(
            tokens=np.ascontiguousarray(self.tokens[:, begin:end]),
            starts=self.starts[first : last + 1].clip(begin, end) - begin,
            sequence_ids=self.sequence_ids[first:last],
            wanted=self.wanted[(begin <= self.wanted) & (self.wanted < end)] - begin,
            has_states=self.has_states,
            images=self.images.part(begin, end) if self.images else None,
        )


def _state_slots(plan: StepPlan, starts: Indices) -> Indices:
    """The three rows of `StateSlots`. A chunk without a route uses the first slot."""
    slots = np.zeros((3, starts[-1]), np.int32)
    before, after, _ = slots
    for chunk, (first, end) in zip(plan.chunks, pairwise(starts.tolist()), strict=True):
        if route := plan.states.get(chunk.sequence_id):
            after[first:end] = route.target
            for length, slot in route.snapshots.items():
                after[first + length - chunk.start - 1] = slot
            before[first] = route.source
            before[first + 1 : end] = after[first : end - 1]
    return slots
