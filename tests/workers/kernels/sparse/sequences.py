"""A few sequences whose blocks lie shuffled in a cache, and steps over parts of them."""

import torch

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernels.interface import Paging

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual.double(), expected.double(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


class Sequences:
    """A chunk is a sequence's index, a first position and an end."""

    def __init__(self, *lengths):
        self.lengths = lengths
        most = blocks_for(max(lengths))
        self.tables = (1 + torch.randperm(len(lengths) * most, dtype=torch.int32)).view(len(lengths), most)

    def cache(self, width, dtype, covered=1):
        """Full of NaNs, which show if an entry is read that should not be."""
        return torch.full((self.tables.numel() + 1, -(-BLOCK_TOKENS // covered), width), torch.nan, dtype=dtype)

    def places(self, sequence, covered=1):
        """The block of each of its entries, and the place within that."""
        lasts = torch.arange(covered - 1, max(self.lengths[sequence], covered - 1), covered)
        return self.tables[sequence, lasts // BLOCK_TOKENS], lasts % BLOCK_TOKENS // covered

    def rows(self, sequence, covered=1):
        blocks, places = self.places(sequence, covered)
        return blocks * -(-BLOCK_TOKENS // covered) + places

    def filled(self, entries, covered=1):
        cache = self.cache(entries[0].shape[1], entries[0].dtype, covered)
        for sequence, own in enumerate(entries):
            cache[self.places(sequence, covered)] = own
        return cache

    def paging(self, chunks):
        owners, positions = torch.tensor(tokens_of(chunks), dtype=torch.int32).T.contiguous()
        slots = self.tables[owners, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        starts = torch.tensor([0, *(end - start for _, start, end in chunks)]).cumsum(0).int()
        return Paging(positions, slots, starts, torch.tensor([own[0] for own in chunks]).int(), self.tables)


def tokens_of(chunks):
    return [(sequence, position) for sequence, start, end in chunks for position in range(start, end)]
