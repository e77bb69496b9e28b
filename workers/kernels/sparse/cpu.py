"""Sparse attention's operations for CPUs. Each checks its tensors, and passes their addresses to `native/sparse/`."""

import torch
from torch import Tensor, float32, int32

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels import _native
from moesaic.workers.kernels.addresses import address_of, optional_address, paging_arguments
from moesaic.workers.kernels.cpu import CpuKernels
from moesaic.workers.kernels.sparse.arguments import Entries, HeadRule
from moesaic.workers.kernels.sparse.reference import SparseOperations

_NO_ENTRIES = (0, 0, 1, *[0] * 8)


def _rule_numbers(rule: HeadRule) -> tuple[float, ...]:
    layout = rule.dim, rule.rotations.shape[1], rule.first_rotated, rule.interleaved, rule.backwards
    vectors = (optional_address(own, rule.dim) for own in (rule.weight, rule.bias))
    return *layout, rule.eps, *vectors, address_of(rule.rotations, float32)


def entries_numbers(entries: Entries | None, tokens: int, dtype: torch.dtype, width: int) -> tuple[int, ...]:
    """As `native/sparse/entries.h` takes them."""
    if not entries:
        return _NO_ENTRIES
    paging, memory, covered, window = entries
    address = address_of(memory, dtype, len(memory), -(-BLOCK_TOKENS // covered), width)
    slots = address_of(paging.slots, int32, tokens)
    return address, width * dtype.itemsize, covered, window, slots, *paging_arguments(paging, tokens)


class Operations(SparseOperations):
    """Each method checks its tensors, and passes their addresses on."""

    _kernels: CpuKernels

    def rotate_heads(self, source: Tensor, rule: HeadRule, positions: Tensor) -> Tensor:
        kernels = self._kernels
        tokens, heads = len(source), source.shape[1] // rule.dim
        is_float = source.dtype is float32
        out = kernels.new_rows(tokens, heads * rule.dim)
        _native.sparse.rotate_heads(
            kernels.native,
            _rule_numbers(rule),
            address_of(source, float32 if is_float else kernels.dtype, *out.shape),
            int(is_float),
            tokens,
            heads,
            address_of(positions, int32, tokens),
            out.data_ptr(),
        )
        return out

    def store_entries(self, source: Tensor, rule: HeadRule, entries: Entries) -> None:
        tokens = len(source)
        _native.sparse.store_entries(
            self._kernels.native,
            _rule_numbers(rule),
            address_of(source, float32, tokens, rule.dim),
            tokens,
            entries_numbers(entries, tokens, self._kernels.dtype, rule.dim),
        )

    def pool(self, projected: Tensor, biases: Tensor, pending: Entries) -> Tensor:
        tokens = len(projected)
        _, groups, dim = biases.shape
        out = self._kernels.empty(tokens, dim, dtype=float32)
        _native.sparse.pool(
            self._kernels.native,
            address_of(projected, float32, tokens, 2 * groups * dim),
            tokens,
            address_of(biases, float32),
            *biases.shape,
            entries_numbers(pending, tokens, float32, 2 * groups * dim),
            out.data_ptr(),
        )
        return out

    def select(self, queries: Tensor, weights: Tensor | None, keys: Entries, top_k: int) -> Tensor:
        kernels = self._kernels
        dim = keys.memory.shape[2]
        tokens, heads = len(queries), queries.shape[1] // dim
        selection = kernels.empty(tokens, top_k, dtype=int32)
        _native.sparse.select(
            kernels.native,
            address_of(queries, kernels.dtype, tokens, heads * dim),
            0 if weights is None else address_of(weights, float32, tokens, heads),
            tokens,
            heads,
            dim,
            entries_numbers(keys, tokens, kernels.dtype, dim),
            top_k,
            selection.data_ptr(),
        )
        return selection

    def attend(
        self,
        queries: Tensor,
        rotated: Tensor | None,
        scale: float,
        near: Entries | None,
        far: Entries | None,
        selection: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        kernels = self._kernels
        tokens, heads, rank = queries.shape
        rotary = 0 if rotated is None else rotated.shape[2]
        top_k = 0 if selection is None else selection.shape[1]
        out = kernels.new_rows(tokens, heads * rank)
        _native.sparse.attend(
            kernels.native,
            (heads, rank, rotary),
            address_of(queries, kernels.dtype),
            0 if rotated is None else address_of(rotated, kernels.dtype, tokens, heads, rotary),
            tokens,
            scale,
            optional_address(sinks, heads),
            *(entries_numbers(own, tokens, kernels.dtype, rank + rotary) for own in (near, far)),
            0 if selection is None else address_of(selection, int32, tokens, top_k),
            top_k,
            out.data_ptr(),
        )
        return out
