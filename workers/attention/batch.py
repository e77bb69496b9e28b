"""A step's chunks as the arrays that the decoder reads."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from moesaic.protos.blocks import BLOCK_TOKENS
from moesaic.workers.attention.sequence import Chunk
from moesaic.workers.kernels.interface import Paging
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.decoder import Batch

Indices: TypeAlias = NDArray[np.int32]


@dataclass(frozen=True)
class HostBatch:
    """The fields of `Batch` and `Paging`, which document them."""

    tokens: Indices  # [3, T]: ids, positions and slots
    starts: Indices
    blocks: Indices
    wanted: Indices

    @classmethod
    def of(cls, chunks: list[Chunk]) -> Self:
        starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
        blocks = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        for chunk, block_row, end in zip(chunks, blocks, starts[1:], strict=True):
            own, span = chunk.sequence.blocks, range(chunk.start, chunk.end)
            block_row[: len(own)] = own
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
            positions += span
            slots += (own[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS for position in span)
            wanted += range(end - len(chunk.logit_positions), end)
        tokens = np.array([token_ids, positions, slots], np.int32)
        return cls(tokens, np.array(starts, np.int32), blocks, np.array(wanted, np.int32))

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has one token, and wants its logits."""
        return self.tokens.shape[1] == len(self.blocks) == len(self.wanted)

    def to(self, device: torch.device) -> Batch:
        arrays = [*self.tokens, self.starts, self.blocks.ravel(), self.wanted]
        whole = upload(np.concatenate(arrays), device)
        token_ids, positions, slots, starts, blocks, wanted = whole.split_with_sizes(list(map(len, arrays)))
        return Batch(token_ids, Paging(positions, slots, starts, blocks.view(self.blocks.shape)), wanted)
