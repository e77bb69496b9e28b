"""The kernel sets for CPUs. Each method checks its tensors, and passes their addresses to the C++ in `native/`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, float32, int32, uint8

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels import _native
from moesaic.workers.kernels.addresses import address_of, optional_address, paging_arguments
from moesaic.workers.kernels.extensions import SomeExtension, load_extension
from moesaic.workers.kernels.formats import ExpertFormat, Heads, Routing, int8_part_bytes, row_numbers
from moesaic.workers.kernels.head_parts import part_of_blocks
from moesaic.workers.kernels.interface import ExpertTable, Matrix, Paging, Quantized
from moesaic.workers.kernels.memory import CPU, RecycledMemory, allocate, new_result


def _row_format(matrix: Matrix) -> tuple[int, ...]:
    return row_numbers(matrix.inputs, matrix.quantization)


class CpuKernels:
    """The C++ kernels for one instruction set. It also implements `NativeKernels` and `Capture`."""

    device = CPU
    rounds_to_fp8 = False

    def __init__(self, name: str, leaves: int, dtype: torch.dtype, threads: int, integer_leaves: int = 0) -> None:
        """`leaves` is the address of one instruction set's inner loops, from `_native.instruction_sets()[name]`.

        With one of `_native.integer_leaves()[name]`, rows are rounded to int8 before they meet a matrix of integers.
        """
        self.name = f"{name} (int8 activations)" if integer_leaves else name
        self.dtype = dtype
        self.native = _native.Kernels(leaves, dtype is torch.bfloat16, threads, integer_leaves)
        self.empty: Callable[..., Tensor] = new_result  # for results, which a recording must be able to keep
        self._recorded_memory = RecycledMemory()

    def begin(self) -> None:
        self._recording = _native.Recording()
        self.empty = self._recorded_memory.empty
        self.native.record_into(self._recording)

    def end(self) -> Callable[[], object]:
        self.native.record_into(None)
        self.empty = new_result
        return self._recording.replay

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, heads: int = 1, quantized: Quantized | None = None
    ) -> Matrix:
        shape = Matrix.of(weight, weight, bias, heads, quantized)
        data = allocate((heads, self.native.matrix_bytes(shape.outputs, _row_format(shape))), uint8)
        for own, room in zip(weight.chunk(heads), data, strict=True):
            source = address_of(own, int32 if quantized else self.dtype)
            self.native.pack(source, shape.outputs, _row_format(shape), room.data_ptr())
        return replace(shape, data=data)

    def expert_bytes(self, form: ExpertFormat) -> int:
        return self.native.expert_bytes(form.numbers)

    def pack_expert(self, form: ExpertFormat, parts: Sequence[Tensor], blob: Tensor) -> None:
        *firsts, down = parts[: form.activation.matrices]
        if extras := [own.view(int32) for own in parts[form.activation.matrices :]]:
            words = torch.cat(extras)
            blob[-4 * (len(words) + -len(words) % 16) :].view(int32)[: len(words)] = words  # padded to a cache line
        dtype = int32 if form.gated else self.dtype
        gated_row = form.gated.row_words(form.width) if form.gated else form.width
        down_row = form.down.row_words(form.inner) if form.down else form.inner
        self.native.pack_expert(
            form.numbers,
            address_of(firsts[0], dtype, form.inner, gated_row),
            address_of(firsts[-1], dtype, form.inner, gated_row),
            address_of(down, int32 if form.down else self.dtype, form.width, down_row),
            address_of(blob, uint8, self.expert_bytes(form)),
        )

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (heads.kv_heads, 2, BLOCK_TOKENS * self.native.padded_head_dim(heads.dim))

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        columns = self.native.panel_columns()
        panels = matrix.data.view(int32).view(-(-matrix.outputs // columns), -1, columns)
        words = panels[ids // columns, :, ids % columns].contiguous()
        return words.view(self.dtype)[:, : matrix.inputs].float().contiguous()

    def new_rows(self, count: int, width: int) -> Tensor:
        return self.empty(count, width, dtype=self.dtype)

    def linear(self, rows: Tensor, matrix: Matrix, rounded: bool = False) -> Tensor:
        tokens = rows.shape[0]
        out = self.empty(tokens, matrix.heads * matrix.outputs, dtype=self.dtype if rounded else float32)
        source = address_of(rows, self.dtype, tokens, matrix.heads * matrix.inputs)
        target = out.data_ptr()
        for part in matrix.parts or (matrix,):
            self.native.linear(
                source,
                tokens,
                part.data.data_ptr(),
                part.heads,
                part.outputs,
                _row_format(part),
                0 if part.order is None else address_of(part.order, int32, part.inputs),
                optional_address(part.bias, part.outputs),
                int(rounded),
                target,
                matrix.outputs,
            )
            target += part.outputs * out.element_size()
        return out

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = self.empty(tokens, width, dtype=self.dtype)
        self.native.add_norm(
            address_of(residual, float32),
            address_of(delta, float32, tokens, width),
            scale,
            address_of(weight, float32, width),
            eps,
            tokens,
            width,
            out.data_ptr(),
        )
        return out

    def norm_heads(self, qkv: Tensor, heads: Heads, weights: Sequence[Tensor], eps: float, clip: float) -> None:
        tokens, width = qkv.shape
        first = 0
        address = address_of(qkv, float32, tokens, (heads.query_heads + 2 * heads.kv_heads) * heads.dim)
        for count, weight in zip((heads.query_heads, heads.kv_heads, heads.kv_heads), weights, strict=False):
            runs = count * heads.dim // len(weight), len(weight)
            self.native.norm_runs(address, tokens, width, first, *runs, address_of(weight, float32), eps)
            first += count * heads.dim
        if clip:
            self.native.clip(address, tokens, width, clip)

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        tokens = qkv.shape[0]
        queries = self.empty(tokens, heads.query_heads * heads.dim, dtype=self.dtype)
        self.native.rope(
            address_of(qkv, float32, tokens, (heads.query_heads + 2 * heads.kv_heads) * heads.dim),
            tokens,
            heads.query_heads,
            heads.kv_heads,
            heads.dim,
            address_of(rotations, float32),
            rotations.shape[1],
            address_of(paging.positions, int32, tokens),
            address_of(paging.slots, int32, tokens),
            *self._grouped_cache(cache, heads),
            queries.data_ptr(),
        )
        return queries

    def attend(
        self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        tokens = queries.shape[0]
        out = self.empty(*queries.shape, dtype=self.dtype)
        self.native.attend(
            address_of(queries, self.dtype, tokens, heads.query_heads * heads.dim),
            heads.query_heads,
            heads.kv_heads,
            heads.dim,
            *self._grouped_cache(cache, heads),
            *paging_arguments(paging, tokens),
            scale,
            heads.window,
            optional_address(sinks, heads.query_heads),
            out.data_ptr(),
        )
        return out

    def some_heads(self, paging: Paging, cache: Tensor, part: int, parts: int) -> tuple[Paging, Tensor]:
        return part_of_blocks(paging, cache, part, parts)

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
        rotated = self.empty(tokens, width, dtype=self.dtype)
        self.native.rope_latent(
            (width // rotary, rank, rotary),
            address_of(queries, float32),
            address_of(latents, float32, tokens, rank + rotary),
            tokens,
            address_of(norm, float32),
            eps,
            address_of(rotations, float32),
            address_of(paging.positions, int32, tokens),
            address_of(paging.slots, int32, tokens),
            *self._latent_cache(cache, rank, rotary),
            rotated.data_ptr(),
        )
        return rotated

    def attend_latent(self, absorbed: Tensor, rotated: Tensor, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        tokens, heads, rank = absorbed.shape
        rotary = rotated.shape[2]
        out = self.empty(tokens, heads * rank, dtype=self.dtype)
        self.native.attend_latent(
            (heads, rank, rotary),
            address_of(absorbed, self.dtype),
            address_of(rotated, self.dtype, tokens, heads, rotary),
            *self._latent_cache(cache, rank, rotary),
            *paging_arguments(paging, tokens),
            scale,
            out.data_ptr(),
        )
        return out

    def _grouped_cache(self, cache: Tensor, heads: Heads) -> tuple[int, int]:
        """Its address, and whether it is int8."""
        if cache.dtype is not torch.int8:
            return address_of(cache, self.dtype), False
        entry_bytes = 2 * heads.kv_heads * int8_part_bytes(heads.dim)
        return address_of(cache, torch.int8, len(cache), BLOCK_TOKENS * entry_bytes), True

    def _latent_cache(self, cache: Tensor, rank: int, rotary: int) -> tuple[int, int]:
        if cache.dtype is not torch.int8:
            return address_of(cache, self.dtype, len(cache), BLOCK_TOKENS, rank + rotary), False
        entry_bytes = int8_part_bytes(rank) + int8_part_bytes(rotary)
        return address_of(cache, torch.int8, len(cache), BLOCK_TOKENS * entry_bytes), True

    def gate(self, rows: Tensor, matrix: Matrix, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits = self.linear(rows, matrix)
        tokens, experts = logits.shape
        ids, weights = (self.empty(tokens, routing.top_k, dtype=dtype) for dtype in (int32, float32))
        self.native.route(
            routing,
            logits.data_ptr(),
            tokens,
            experts,
            optional_address(bias, experts),
            ids.data_ptr(),
            weights.data_ptr(),
        )
        return ids, weights

    def store_ids(self, table: Tensor, slots: Tensor, ids: Tensor) -> None:
        tokens, top_k = ids.shape
        self.native.store_ids(
            address_of(table, int32, len(table), top_k),
            address_of(slots, int32, tokens),
            address_of(ids, int32),
            tokens,
            top_k,
        )

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable, out: Tensor) -> int:
        tokens, top_k = ids.shape
        width = table.format.width
        return self.native.experts(
            table.format.numbers,
            address_of(rows, self.dtype, tokens, width),
            tokens,
            address_of(ids, int32),
            top_k,
            address_of(table.blobs, uint8),
            address_of(table.slots, int32),
            table.slots.shape[0],
            address_of(out, self.dtype, out.shape[0], width),
            out.shape[0],
        )

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = order.shape
        width = outputs.shape[1]
        out = self.empty(tokens, width, dtype=float32)
        self.native.combine(
            address_of(outputs, self.dtype),
            address_of(order, int32),
            address_of(weights, float32, tokens, top_k),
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
        order = self.empty(tokens, top_k, dtype=int32)
        counts = self.empty(len(targets), 2, dtype=int32)
        self.native.split(
            address_of(rows, self.dtype),
            *rows.shape,
            address_of(ids, int32, len(rows), top_k),
            top_k,
            address_of(peer_of, int32),
            len(targets),
            address_of(targets, torch.int64),
            alignment,
            order.data_ptr(),
            counts.data_ptr(),
        )
        return counts, order

    def extension(self, definition: type[SomeExtension]) -> SomeExtension:
        return load_extension(definition, "cpu", self)

    def rest(self) -> None:
        self.native.rest()
