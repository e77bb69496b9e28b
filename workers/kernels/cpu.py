"""The operations on the C++ kernels in `native/`, which take tensors as addresses."""

from collections.abc import Callable

import torch
from torch import Tensor, float32, int32, uint8

from moesaic.protos.blocks import BLOCK_TOKENS
from moesaic.workers.kernels import _native
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import ExpertTable, Heads, Matrix, Paging
from moesaic.workers.kernels.memory import CPU, RecycledMemory, allocate


def _address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """The tensor's address, once it is known to have the layout that the C++ side will assume."""
    if tensor.dtype is not dtype or not tensor.is_contiguous() or (shape and tensor.shape != shape):
        raise ValueError(f"expected a contiguous {dtype} {shape}, got {tensor.dtype} {tuple(tensor.shape)}")
    return tensor.data_ptr()


class CpuKernels:
    device = CPU

    def __init__(self, name: str, leaves: int, dtype: torch.dtype, threads: int) -> None:
        """`name` and `leaves` are an entry of `_native.instruction_sets()`."""
        self.name = name
        self.dtype = dtype
        self._native = _native.Kernels(leaves, dtype is torch.bfloat16, threads)
        self._empty: Callable[..., Tensor] = torch.empty
        self._recorded_memory = RecycledMemory()

    def begin(self) -> None:
        self._recording, self._empty = _native.Recording(), self._recorded_memory.empty
        self._native.record_into(self._recording)

    def end(self) -> Callable[[], object]:
        self._native.record_into(None)
        self._empty = torch.empty
        return self._recording.replay

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weight.shape
        data = allocate((self._native.matrix_bytes(outputs, inputs),), uint8)
        self._native.pack(_address(weight, self.dtype), outputs, inputs, data.data_ptr())
        return Matrix(data, outputs, inputs, None if bias is None else bias.float())

    def expert_bytes(self, form: ExpertFormat) -> int:
        return self._native.expert_bytes(form.numbers)

    def pack_expert(self, form: ExpertFormat, gate: Tensor, up: Tensor, down: Tensor, blob: Tensor) -> None:
        dtype, gated_row, down_row = self.dtype, form.width, form.inner
        if form.gated and form.down:
            dtype, gated_row, down_row = int32, form.gated.row_words(form.width), form.down.row_words(form.inner)
        self._native.pack_expert(
            form.numbers,
            _address(gate, dtype, form.inner, gated_row),
            _address(up, dtype, form.inner, gated_row),
            _address(down, dtype, form.width, down_row),
            _address(blob, uint8, self.expert_bytes(form)),
        )

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (heads.kv_heads, 2, BLOCK_TOKENS * self._native.padded_head_dim(heads.dim))

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        columns = self._native.panel_columns()
        panels = matrix.data.view(int32).view(-(-matrix.outputs // columns), -1, columns)
        words = panels[ids // columns, :, ids % columns].contiguous()
        return words.view(self.dtype)[:, : matrix.inputs].float().contiguous()

    def linear(self, rows: Tensor, matrix: Matrix) -> Tensor:
        tokens = rows.shape[0]
        out = self._empty(tokens, matrix.outputs, dtype=float32)
        self._native.linear(
            _address(rows, self.dtype, tokens, matrix.inputs),
            tokens,
            matrix.data.data_ptr(),
            matrix.outputs,
            matrix.inputs,
            0 if matrix.bias is None else _address(matrix.bias, float32, matrix.outputs),
            out.data_ptr(),
        )
        return out

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = self._empty(tokens, width, dtype=self.dtype)
        self._native.add_norm(
            _address(residual, float32),
            _address(delta, float32, tokens, width),
            scale,
            _address(weight, float32, width),
            eps,
            tokens,
            width,
            out.data_ptr(),
        )
        return out

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        tokens = qkv.shape[0]
        queries = self._empty(tokens, heads.query_heads * heads.dim, dtype=self.dtype)
        self._native.rope(
            _address(qkv, float32, tokens, (heads.query_heads + 2 * heads.kv_heads) * heads.dim),
            tokens,
            heads.query_heads,
            heads.kv_heads,
            heads.dim,
            _address(rotations, float32),
            _address(paging.positions, int32, tokens),
            _address(paging.slots, int32, tokens),
            _address(cache, self.dtype),
            queries.data_ptr(),
        )
        return queries

    def attend(self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        tokens = queries.shape[0]
        sequences, most_blocks = paging.blocks.shape
        out = self._empty(*queries.shape, dtype=self.dtype)
        self._native.attend(
            _address(queries, self.dtype, tokens, heads.query_heads * heads.dim),
            heads.query_heads,
            heads.kv_heads,
            heads.dim,
            _address(cache, self.dtype),
            sequences,
            _address(paging.starts, int32, sequences + 1),
            _address(paging.positions, int32, tokens),
            _address(paging.blocks, int32),
            most_blocks,
            scale,
            out.data_ptr(),
        )
        return out

    def gate(self, rows: Tensor, matrix: Matrix, top_k: int) -> tuple[Tensor, Tensor]:
        tokens = rows.shape[0]
        ids, weights = self._empty(tokens, top_k, dtype=int32), self._empty(tokens, top_k, dtype=float32)
        self._native.gate(
            _address(rows, self.dtype, tokens, matrix.inputs),
            tokens,
            matrix.data.data_ptr(),
            matrix.outputs,
            matrix.inputs,
            top_k,
            ids.data_ptr(),
            weights.data_ptr(),
        )
        return ids, weights

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable, out: Tensor) -> int:
        (tokens, top_k), width, out_rows = ids.shape, table.format.width, out.shape[0]
        return self._native.experts(
            table.format.numbers,
            _address(rows, self.dtype, tokens, width),
            tokens,
            _address(ids, int32),
            top_k,
            _address(table.blobs, uint8),
            _address(table.slots, int32),
            table.slots.shape[0],
            _address(out, self.dtype, out_rows, width),
            out_rows,
        )

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        (tokens, top_k), width = order.shape, outputs.shape[1]
        out = self._empty(tokens, width, dtype=float32)
        self._native.combine(
            _address(outputs, self.dtype),
            _address(order, int32),
            _address(weights, float32, tokens, top_k),
            tokens,
            top_k,
            width,
            out.data_ptr(),
        )
        return out

    def split(
        self, rows: Tensor, ids: Tensor, peer_of: Tensor, targets: Tensor, alignment: int
    ) -> tuple[Tensor, Tensor]:
        (tokens, width), top_k, peers = rows.shape, ids.shape[1], targets.shape[0]
        order, counts = self._empty(tokens, top_k, dtype=int32), self._empty(peers, 2, dtype=int32)
        self._native.split(
            _address(rows, self.dtype),
            tokens,
            width,
            _address(ids, int32, tokens, top_k),
            top_k,
            _address(peer_of, int32),
            peers,
            _address(targets, torch.int64),
            alignment,
            order.data_ptr(),
            counts.data_ptr(),
        )
        return counts, order

    def rest(self) -> None:
        self._native.rest()
