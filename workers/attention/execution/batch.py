"""A step's chunks as the arrays that the decoder reads."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.attention.scheduling.sequence import Chunk
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.decoder import Batch

Indices: TypeAlias = NDArray[np.int32]


@dataclass(frozen=True)
class HostBatch:
    """The fields of `Batch` and `Paging`, which document them."""

    tokens: Indices  # [2 + tables, T]: ids, positions, and slots for each table
    starts: Indices
    blocks: Indices  # [tables, S, most blocks]
    wanted: Indices

    @classmethod
    def of(cls, chunks: list[Chunk]) -> Self:
        starts, tables = (
            [0, *accumulate(chunk.end - chunk.start for chunk in chunks)],
            1 + bool(chunks[0].sequence.window_blocks),
        )
        blocks = np.zeros((tables, len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
        token_ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        wanted: list[int] = []
        for index, (chunk, end) in enumerate(zip(chunks, starts[1:], strict=True)):
            for table, own in zip(blocks, (chunk.sequence.blocks, chunk.sequence.window_blocks), strict=False):
                table[index, : len(own)] = own
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            owners += [index] * (chunk.end - chunk.start)
            wanted += range(end - len(chunk.logit_positions), end)
        indices, offsets = np.divmod(positions, BLOCK_TOKENS)
        tokens = np.array([token_ids, positions, *(blocks[:, owners, indices] * BLOCK_TOKENS + offsets)], np.int32)
        return cls(tokens, np.array(starts, np.int32), blocks, np.array(wanted, np.int32))

    @property
    def sequences(self) -> int:
        return len(self.starts) - 1

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has one token, and wants its logits."""
        return bool(self.tokens.shape[1] == self.sequences == len(self.wanted))

    def padded(self, size: int) -> "HostBatch":
        """Of a decode batch. Padding repeats the last row, so it wakes no further expert, and writes the same bits."""
        rows = np.minimum(np.arange(size), self.sequences - 1)
        counting = np.arange(size + 1, dtype=np.int32)
        return HostBatch(self.tokens.take(rows, axis=1), counting, self.blocks.take(rows, axis=1), counting[:-1])

    def to(self, device: torch.device) -> Batch:
        arrays = self.tokens, self.starts, self.blocks, self.wanted
        parts = upload(np.concatenate([array.ravel() for array in arrays]), device).split_with_sizes(
            [a.size for a in arrays]
        )
        return Batch.of(*(part.view(array.shape) for part, array in zip(parts, arrays, strict=True)))
