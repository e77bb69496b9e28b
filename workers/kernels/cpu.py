"""The kernel sets for CPUs. Each method checks its tensors, and passes their addresses to the C++ in `native/`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, float32, int32, uint8

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels import _native
from moesaic.workers.kernels.formats import PLAIN, ExpertFormat, Heads, Routing
from moesaic.workers.kernels.interface import ExpertTable, Matrix, Paging, Quantized
from moesaic.workers.kernels.memory import CPU, RecycledMemory, allocate


def _address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """The tensor's address, once it is known to have the layout that the C++ side will assume."""
    if tensor.dtype is not dtype or not tensor.is_contiguous() or (shape and tensor.shape != shape):
        raise ValueError(f"expected a contiguous {dtype} {shape}, got {tensor.dtype} {tuple(tensor.shape)}")
    return tensor.data_ptr()


def _optional(tensor: Tensor | None, length: int) -> int:
    return 0 if tensor is None else _address(tensor, float32, length)


def _pages(paging: Paging, tokens: int) -> tuple[int, ...]:
    sequences = paging.sequence_ids.shape[0]
    return (
        sequences,
        _address(paging.starts, int32, sequences + 1),
        _address(paging.positions, int32, tokens),
        _address(paging.sequence_ids, int32),
        _address(paging.tables[0], int32),
        paging.tables.stride(0),
    )


def _row_format(matrix: Matrix) -> tuple[int, ...]:
    return matrix.inputs, *(matrix.quantization or PLAIN)


class CpuKernels:
    """The C++ kernels for one instruction set. It also implements `NativeKernels` and `Capture`."""

    device = CPU
    rounds_to_fp8 = False

    def __init__(self, name: str, leaves: int, dtype: torch.dtype, threads: int) -> None:
        """`name` and `leaves` are an entry of `_native.instruction_sets()`."""
        self.name = name
        self.dtype = dtype
        self.native = _native.Kernels(leaves, dtype is torch.bfloat16, threads)
        self._empty: Callable[..., Tensor] = torch.empty
        self._recorded_memory = RecycledMemory()

    def begin(self) -> None:
        self._recording = _native.Recording()
        self._empty = self._recorded_memory.empty
        self.native.record_into(self._recording)

    def end(self) -> Callable[[], object]:
        self.native.record_into(None)
        self._empty = torch.empty
        return self._recording.replay

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, heads: int = 1, quantized: Quantized | None = None
    ) -> Matrix:
        shape = Matrix.of(weight, weight, bias, heads, quantized)
        data = allocate((heads, self.native.matrix_bytes(shape.outputs, _row_format(shape))), uint8)
        for own, room in zip(weight.chunk(heads), data, strict=True):
            source = _address(own, int32 if quantized else self.dtype)
            self.native.pack(source, shape.outputs, _row_format(shape), room.data_ptr())
        return replace(shape, data=data)

    def expert_bytes(self, form: ExpertFormat) -> int:
        return self.native.expert_bytes(form.numbers)

    def pack_expert(self, form: ExpertFormat, parts: Sequence[Tensor], blob: Tensor) -> None:
        gate, up, down, *biases = parts
        for bias in biases:  # padded to a cache line
            blob[-4 * (form.biases + -form.biases % 16) :].view(float32)[: form.biases] = bias
        dtype = int32 if form.gated else self.dtype
        gated_row = form.gated.row_words(form.width) if form.gated else form.width
        down_row = form.down.row_words(form.inner) if form.down else form.inner
        self.native.pack_expert(
            form.numbers,
            _address(gate, dtype, form.inner, gated_row),
            _address(up, dtype, form.inner, gated_row),
            _address(down, dtype, form.width, down_row),
            _address(blob, uint8, self.expert_bytes(form)),
        )

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (heads.kv_heads, 2, BLOCK_TOKENS * self.native.padded_head_dim(heads.dim))

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        columns = self.native.panel_columns()
        panels = matrix.data.view(int32).view(-(-matrix.outputs // columns), -1, columns)
        words = panels[ids // columns, :, ids % columns].contiguous()
        return words.view(self.dtype)[:, : matrix.inputs].float().contiguous()

    def new_rows(self, count: int, width: int) -> Tensor:
        return self._empty(count, width, dtype=self.dtype)

    def linear(self, rows: Tensor, matrix: Matrix, rounded: bool = False) -> Tensor:
        tokens = rows.shape[0]
        out = self._empty(tokens, matrix.heads * matrix.outputs, dtype=self.dtype if rounded else float32)
        self.native.linear(
            _address(rows, self.dtype, tokens, matrix.heads * matrix.inputs),
            tokens,
            matrix.data.data_ptr(),
            matrix.heads,
            matrix.outputs,
            _row_format(matrix),
            _optional(matrix.bias, matrix.outputs),
            int(rounded),
            out.data_ptr(),
        )
        return out

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = self._empty(tokens, width, dtype=self.dtype)
        self.native.add_norm(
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

    def norm_heads(self, qkv: Tensor, heads: Heads, weights: Sequence[Tensor], eps: float, clip: float) -> None:
        tokens, width = qkv.shape
        first = 0
        address = _address(qkv, float32, tokens, (heads.query_heads + 2 * heads.kv_heads) * heads.dim)
        for count, weight in zip((heads.query_heads, heads.kv_heads), weights, strict=False):
            runs = count * heads.dim // len(weight), len(weight)
            self.native.norm_runs(address, tokens, width, first, *runs, _address(weight, float32), eps)
            first += count * heads.dim
        if clip:
            self.native.clip(address, tokens, width, clip)

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        tokens = qkv.shape[0]
        queries = self._empty(tokens, heads.query_heads * heads.dim, dtype=self.dtype)
        self.native.rope(
            _address(qkv, float32, tokens, (heads.query_heads + 2 * heads.kv_heads) * heads.dim),
            tokens,
            heads.query_heads,
            heads.kv_heads,
            heads.dim,
            _address(rotations, float32),
            rotations.shape[1],
            _address(paging.positions, int32, tokens),
            _address(paging.slots, int32, tokens),
            _address(cache, self.dtype),
            queries.data_ptr(),
        )
        return queries

    def attend(
        self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        tokens = queries.shape[0]
        out = self._empty(*queries.shape, dtype=self.dtype)
        self.native.attend(
            _address(queries, self.dtype, tokens, heads.query_heads * heads.dim),
            heads.query_heads,
            heads.kv_heads,
            heads.dim,
            _address(cache, self.dtype),
            *_pages(paging, tokens),
            scale,
            heads.window,
            _optional(sinks, heads.query_heads),
            out.data_ptr(),
        )
        return out

    def rope_latent(
        self,
        queries: Tensor,
        latents: Tensor,
        norm: Tensor,
        eps: float,
        rotations: Tensor,
        paging: Paging,
        cache: Tensor,
    ) -> Tensor:
        tokens, width = queries.shape
        rank, rotary = len(norm), rotations.shape[1]
        rotated = self._empty(tokens, width, dtype=self.dtype)
        self.native.rope_latent(
            (width // rotary, rank, rotary),
            _address(queries, float32),
            _address(latents, float32, tokens, rank + rotary),
            tokens,
            _address(norm, float32),
            eps,
            _address(rotations, float32),
            _address(paging.positions, int32, tokens),
            _address(paging.slots, int32, tokens),
            _address(cache, self.dtype, len(cache), BLOCK_TOKENS, rank + rotary),
            rotated.data_ptr(),
        )
        return rotated

    def attend_latent(self, absorbed: Tensor, rotated: Tensor, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        tokens, heads, rank = absorbed.shape
        rotary = rotated.shape[2]
        out = self._empty(tokens, heads * rank, dtype=self.dtype)
        self.native.attend_latent(
            (heads, rank, rotary),
            _address(absorbed, self.dtype),
            _address(rotated, self.dtype, tokens, heads, rotary),
            _address(cache, self.dtype, len(cache), BLOCK_TOKENS, rank + rotary),
            *_pages(paging, tokens),
            scale,
            out.data_ptr(),
        )
        return out

    def gate(self, rows: Tensor, matrix: Matrix, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits = self.linear(rows, matrix)
        tokens, experts = logits.shape
        ids, weights = (self._empty(tokens, routing.top_k, dtype=dtype) for dtype in (int32, float32))
        self.native.route(
            routing, logits.data_ptr(), tokens, experts, _optional(bias, experts), ids.data_ptr(), weights.data_ptr()
        )
        return ids, weights

    def store_ids(self, table: Tensor, slots: Tensor, ids: Tensor) -> None:
        tokens, top_k = ids.shape
        self.native.store_ids(
            _address(table, int32, len(table), top_k),
            _address(slots, int32, tokens),
            _address(ids, int32),
            tokens,
            top_k,
        )

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable, out: Tensor) -> int:
        tokens, top_k = ids.shape
        width = table.format.width
        return self.native.experts(
            table.format.numbers,
            _address(rows, self.dtype, tokens, width),
            tokens,
            _address(ids, int32),
            top_k,
            _address(table.blobs, uint8),
            _address(table.slots, int32),
            table.slots.shape[0],
            _address(out, self.dtype, out.shape[0], width),
            out.shape[0],
        )

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = order.shape
        width = outputs.shape[1]
        out = self._empty(tokens, width, dtype=float32)
        self.native.combine(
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
        tokens, top_k = ids.shape
        order = self._empty(tokens, top_k, dtype=int32)
        counts = self._empty(len(targets), 2, dtype=int32)
        self.native.split(
            _address(rows, self.dtype),
            *rows.shape,
            _address(ids, int32, len(rows), top_k),
            top_k,
            _address(peer_of, int32),
            len(targets),
            _address(targets, torch.int64),
            alignment,
            order.data_ptr(),
            counts.data_ptr(),
        )
        return counts, order

    def rest(self) -> None:
        self.native.rest()
