"""The tiles of matrix multiplication and attention. They depend on the model and the dtype, never on the batch."""

import math
from typing import NamedTuple

import torch

SPAN_TOKENS = 512  # attention's softmax is cut at multiples of this position


class Tile(NamedTuple):
    """The part of a result that one GPU program computes, and how that program is launched."""

    rows: int
    columns: int
    depth: int  # how many terms of the sum one step takes
    warps: int
    most_stages: int  # of loads in flight, which changes no bit

    def stages(self, dtype: torch.dtype, shared_bytes: int) -> int:
        return min(self.most_stages, shared_bytes // ((self.rows + self.columns) * self.depth * dtype.itemsize))


_FLOAT32 = Tile(64, 64, 32, warps=8, most_stages=2)  # it runs without tensor cores


def dense_tile(outputs: int, dtype: torch.dtype, group: int) -> Tile:
    """A decode step has few rows and may not split a sum, so a narrow matrix needs narrow tiles to fill the GPU."""
    if dtype is torch.float32:
        return _FLOAT32
    if group:
        return Tile(64, 32 if outputs < 4096 else 64, math.gcd(group, 128), warps=4, most_stages=4)
    if outputs < 1024:
        return Tile(64, 16, 128, warps=4, most_stages=6)
    return Tile(64, 64, 128, warps=4, most_stages=5) if outputs < 8192 else Tile(64, 128, 64, warps=4, most_stages=4)


def expert_tile(dtype: torch.dtype, group: int) -> Tile:
    """The tile is tall enough for prefill. In a decode step its empty rows cost arithmetic, but no memory traffic."""
    if group and dtype is not torch.float32:  # a quantized product holds two tiles of sums
        return Tile(64, 128, math.gcd(group, 128), warps=8, most_stages=3)
    return _FLOAT32 if dtype is torch.float32 else Tile(128, 128, 64, warps=8, most_stages=3)


def attention_tile(padded_dim: int, dtype: torch.dtype) -> Tile:
    """Rows are (token, query head) pairs, and columns are keys."""
    keys = min(64, (16 << 10) // (padded_dim * dtype.itemsize))
    rows = 16 if dtype is torch.float32 else 64
    return Tile(rows, keys, padded_dim, warps=4 if padded_dim <= 128 else 8, most_stages=2)


def latent_tile(dtype: torch.dtype) -> Tile:
    """A row's sums are as wide as a latent, so few rows fill the registers."""
    return Tile(16, 16 if dtype is torch.float32 else 32, 0, warps=8, most_stages=2)
