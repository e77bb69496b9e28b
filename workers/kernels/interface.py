"""The operations that a kernel set provides.

Dimensions: T tokens in the step, S sequences, W the model's width, E experts, K experts per token,
I an expert's inner width, H query heads, G KV heads, D a head's width.

"Rows" are in the model's dtype: they are what enters a product or crosses a link. The residual stream and
the results of products are float32. Indices are int32.

Every kernel set keeps one rule: a token's result has the same bits whatever else is in the call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from moesaic.workers.kernels.formats import ExpertFormat

ABSENT, LATER = -1, -2  # in place of an expert's slot: it may not be asked for, or another call will compute it


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, in the layout of the kernel set that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None


@dataclass(frozen=True)
class ExpertTable:
    """Where one layer's experts lie."""

    blobs: Tensor  # [slots, expert_bytes] uint8
    slots: Tensor  # [E]
    format: ExpertFormat


@dataclass(frozen=True)
class Heads:
    query_heads: int
    kv_heads: int
    dim: int


@dataclass(frozen=True)
class Paging:
    """Where a step's tokens stand in their sequences and in the KV cache."""

    positions: Tensor  # [T]
    slots: Tensor  # [T], block * BLOCK_TOKENS + position % BLOCK_TOKENS
    starts: Tensor  # [S + 1], each sequence's first token in the step
    blocks: Tensor  # [S, most blocks], each sequence's blocks in order


class Kernels(Protocol):
    """One thread at a time may call a kernel set. Weights are packed from the host; all else is on `device`."""

    name: str
    dtype: torch.dtype
    device: torch.device

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Lay out an [outputs, inputs] matrix for `linear`, `gate` and `lookup`."""

    def expert_bytes(self, form: ExpertFormat) -> int:
        """The size of a packed expert."""

    def pack_expert(self, form: ExpertFormat, gate: Tensor, up: Tensor, down: Tensor, blob: Tensor) -> None:
        """Lay out an expert ([I, W], [I, W] and [W, I], or their quantized forms) in `blob`, which may be on the host.

        Any thread may call this at any time.
        """

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        """The shape of one block of one layer's KV cache. A new cache must be zeroed."""

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        """The matrix's rows `ids`, as float32."""

    def linear(self, rows: Tensor, matrix: Matrix) -> Tensor:
        """rows @ matrix.T + bias, as float32."""

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        """Add delta * scale to `residual` in place, and return its RMS norm as rows."""

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        """Rotate queries and keys, put keys and values in the cache, and return the queries as rows.

        `qkv` is [T, (H + 2G) * D]. `rotations[position]` is D / 2 cosines, then D / 2 sines.
        """

    def attend(self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        """Causal attention of each token over its sequence's cache, as [T, H * D] rows."""

    def gate(self, rows: Tensor, matrix: Matrix, top_k: int) -> tuple[Tensor, Tensor]:
        """Each row's best experts, best first, and the softmax of their logits: two [T, K] tensors."""

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable, out: Tensor) -> int:
        """Write down(silu(gate(row)) * up(row)) to `out` for each of the [T, K] `ids` that is not negative.

        `out` has a row for each, in the order of `ids`. A token names no expert twice. The rows of an expert whose
        slot is LATER are left as they are. An ABSENT one raises ValueError, or gives NaNs where the host could only
        learn of it by waiting. Returns the number of experts that it read, or 0 for the same reason.
        """

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        """For each token, the sum over k, first to last, of outputs[order[t, k]] * weights[t, k]."""

    def rest(self) -> None:
        """Give the cores up at once: the caller is about to wait for another process."""


@runtime_checkable
class RowSplitting(Protocol):
    """What a kernel set may offer in place of `exchange.splitting.split_exactly`, which defines it."""

    def split(
        self, rows: Tensor, ids: Tensor, peer_of: Tensor, targets: Tensor, alignment: int
    ) -> tuple[Tensor, Tensor]:
        """Write each peer's request at its address in `targets`. Returns their counts, and the order."""


@runtime_checkable
class Capture(Protocol):
    """Between `begin` and `end`, calls of kernels are noted and not run. Captures share the memory of their results,
    so all those of one step must be replayed, in order, before another step's.
    """

    def begin(self) -> None: ...

    def end(self) -> Callable[[], object]:
        """Returns the function that runs the calls since `begin`, on the very same tensors."""
