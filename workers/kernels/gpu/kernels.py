"""Launching the Triton kernels. Nothing here reads a device tensor's values, so nothing waits for the GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float32, int32

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels.formats import PLAIN, ExpertFormat, Heads, Quantization, Routing
from moesaic.workers.kernels.gpu import attention, products, rowwise
from moesaic.workers.kernels.gpu.tiles import SPAN_TOKENS, Tile, attention_tile, dense_tile, expert_tile, latent_tile
from moesaic.workers.kernels.interface import ExpertTable, Matrix, Paging, Quantized

# Left to itself the compiler fuses a multiply and an add in one kernel and not in another that must agree with it.
# Every launch takes this: the default follows Triton's version and the environment.
_UNFUSED = {"enable_fp_fusion": False}
_SLOT_ALIGNMENT = 256
_ATTENTION_PROGRAMS = 512  # a decode step with fewer shares out its spans, until it has about this many
_MOST_SPAN_BYTES = 256 << 20
_FOLD_ROWS = 4
_ROPE_HEADS = 64
_COMBINE_COLUMNS = 512
_GROUPING_CHUNK = 1024


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _padded(count: int, least: int = 2) -> int:
    """Triton's tensors have sides that are powers of two."""
    return max(1 << (count - 1).bit_length(), least)


class TritonKernels:
    """The kernel set for GPUs."""

    def __init__(self, name: str, dtype: torch.dtype, device: torch.device, shared_bytes: int) -> None:
        """`shared_bytes` is the shared memory that the GPU allows one program."""
        self.name = name
        self.dtype = dtype
        self.device = device
        self._shared_bytes = shared_bytes

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, heads: int = 1, quantized: Quantized | None = None
    ) -> Matrix:
        return Matrix.of(weight.to(self.device), weight, bias, heads, quantized)

    def expert_bytes(self, form: ExpertFormat) -> int:
        return _divide_up(sum(form.part_bytes(self.dtype.itemsize)), _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT

    def pack_expert(self, form: ExpertFormat, parts: Sequence[Tensor], blob: Tensor) -> None:
        """Gate and up rows alternate, so that one tile holds both factors of a hidden element. Biases come last."""
        gate, up, down, *biases = parts
        for bias in biases:
            blob.view(float32)[-form.biases :].copy_(bias)
        elements = blob.view(gate.dtype)
        end = 2 * gate.numel()
        gated = elements[:end].view(form.inner, 2, -1)
        gated[:, 0].copy_(gate)
        gated[:, 1].copy_(up)
        elements[end : end + down.numel()].copy_(down.flatten())

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (heads.kv_heads, 2, BLOCK_TOKENS, heads.dim)

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        return matrix.data.index_select(0, ids).float()

    def new_rows(self, count: int, width: int) -> Tensor:
        return self._empty(self.dtype, count, width)

    def linear(self, rows: Tensor, matrix: Matrix, rounded: bool = False) -> Tensor:
        quantization = matrix.quantization or PLAIN
        tile = dense_tile(matrix.heads * matrix.outputs, self.dtype, quantization.group)
        out = self._empty(self.dtype if rounded else float32, len(rows), matrix.heads * matrix.outputs)
        products.linear[_divide_up(len(rows), tile.rows), _divide_up(matrix.outputs, tile.columns), matrix.heads](
            rows,
            matrix.data,
            matrix.bias,
            out,
            len(rows),
            HEADS=matrix.heads,
            **self._product(matrix.outputs, matrix.inputs, tile, quantization),
        )
        return out

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = self._empty(self.dtype, tokens, width)
        warps = min(max(_padded(width) // 256, 1), 8)  # two warps that held one element would race to update it
        rowwise.add_norm[(tokens,)](
            residual, delta, weight, out, scale, eps, width, _padded(width), num_warps=warps, **_UNFUSED
        )
        return out

    def norm_heads(self, qkv: Tensor, heads: Heads, weights: Sequence[Tensor], eps: float, clip: float) -> None:
        first = 0
        limit = clip or math.inf
        counts = [heads.query_heads, heads.kv_heads] + ([heads.kv_heads] if clip else [])  # values are only clipped
        for count, weight in zip(counts, [*weights, None, None, None], strict=False):
            length = count * heads.dim if weight is None else len(weight)
            rowwise.norm_runs[len(qkv), count * heads.dim // length](
                qkv,
                weight,
                eps,
                limit,
                qkv.shape[1],
                first,
                length,
                _padded(length),
                num_warps=1 if length <= 256 else 2,
                **_UNFUSED,
            )
            first += count * heads.dim

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        queries = self._empty(self.dtype, len(qkv), heads.query_heads * heads.dim)
        group = _padded(heads.query_heads // heads.kv_heads)
        tokens = max(_ROPE_HEADS // group, 1)
        rowwise.rope[_divide_up(len(qkv), tokens), heads.kv_heads](
            qkv,
            rotations,
            paging.positions,
            paging.slots,
            cache,
            queries,
            len(qkv),
            TOKENS=tokens,
            PADDED_GROUP=group,
            ROTARY=rotations.shape[1],
            num_warps=8,
            **_cache_layout(heads),
            **_UNFUSED,
        )
        return queries

    def attend(
        self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        tile = attention_tile(_padded(heads.dim, least=16), self.dtype)
        return self._attend(queries, None, heads, scale, paging, cache, sinks, tile)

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
        rank, rotary = len(norm), rotations.shape[1]
        rotated = torch.empty_like(queries, dtype=self.dtype)
        heads = queries.shape[1] // rotary
        rowwise.rope_latent[(len(queries),)](
            *(queries, latents, norm, rotations, paging.positions, paging.slots, cache, rotated, eps),
            *(heads, _padded(heads), rank, _padded(rank), rotary, _padded(rotary)),
            **_UNFUSED,
        )
        return rotated

    def attend_latent(self, absorbed: Tensor, rotated: Tensor, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        heads = Heads(absorbed.shape[1], 1, absorbed.shape[2])
        return self._attend(absorbed.flatten(1), rotated, heads, scale, paging, cache, None, latent_tile(self.dtype))

    def gate(self, rows: Tensor, matrix: Matrix, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits = self.linear(rows, matrix)
        tokens, experts = logits.shape
        ids, weights = (self._empty(dtype, tokens, routing.top_k) for dtype in (int32, float32))
        rowwise.route[(tokens,)](
            logits, bias, ids, weights, experts, _padded(experts), *routing, num_warps=1, **_UNFUSED
        )
        return ids, weights

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable, out: Tensor) -> int:
        tokens, pairs, experts = len(rows), len(out), len(table.slots)
        form = table.format
        members = self._empty(int32, experts, tokens, 2)
        counts = self._empty(int32, experts)
        products.group_pairs[(experts,)](ids, members, counts, tokens, pairs, ids.shape[1], _GROUPING_CHUNK, **_UNFUSED)

        elements = table.blobs.view(int32 if form.gated else self.dtype)

        def multiply(inputs: Tensor, matrices: Tensor, outputs: int, results: Tensor, gated: bool) -> None:
            quantization = (form.gated if gated else form.down) or PLAIN
            biases = table.blobs.view(float32)[:, (0 if gated else 2 * form.inner) - form.biases :]
            tile = expert_tile(self.dtype, quantization.group)
            tiles = min(pairs, pairs // tile.rows + experts)
            products.grouped[_divide_up(outputs, tile.columns), tiles](
                inputs,
                matrices,
                biases if form.biased else None,
                table.slots,
                members,
                counts,
                results,
                tokens,
                EXPERTS=experts,
                PADDED_EXPERTS=_padded(experts),
                SLOT_STRIDE=elements.stride(0),
                GATED=gated,
                BIAS_STRIDE=biases.stride(0),
                LIMIT=form.clamp.limit if form.clamp else 0,
                ALPHA=form.clamp.alpha if form.clamp else 0,
                **self._product(outputs, inputs.shape[1], tile, quantization),
            )

        hidden = self._empty(self.dtype, pairs, form.inner)
        down_at = form.part_bytes(self.dtype.itemsize)[0]
        multiply(rows, elements, 2 * form.inner, hidden, gated=True)
        multiply(hidden, elements[:, down_at // elements.element_size() :], form.width, out, gated=False)
        return 0

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = order.shape
        width = outputs.shape[1]
        out = self._empty(float32, tokens, width)
        rowwise.combine[tokens, _divide_up(width, _COMBINE_COLUMNS)](
            outputs, order, weights, out, top_k, width, _COMBINE_COLUMNS, **_UNFUSED
        )
        return out

    def rest(self) -> None:
        pass

    def _attend(
        self,
        queries: Tensor,
        rotated: Tensor | None,
        heads: Heads,
        scale: float,
        paging: Paging,
        cache: Tensor,
        sinks: Tensor | None,
        tile: Tile,
    ) -> Tensor:
        tokens = len(queries)
        sequences = len(paging.sequence_ids)
        layout = _cache_layout(heads)
        padded_dim = layout["PADDED_DIM"]
        rotary = 0 if rotated is None else rotated.shape[2]
        spans = _divide_up(paging.tables.shape[1] * BLOCK_TOKENS, SPAN_TOKENS)
        span_elements = tokens * heads.query_heads * (padded_dim + 4)
        shares = min(spans, _ATTENTION_PROGRAMS // (tokens * heads.kv_heads * _divide_up(layout["GROUP"], tile.rows)))
        partial_bytes = spans * span_elements * float32.itemsize
        if heads.window or tokens > sequences or shares < 2 or partial_bytes > _MOST_SPAN_BYTES:
            shares, spans = 1, 0

        out = torch.empty_like(queries)
        partial = self._empty(float32, max(spans * span_elements, 1))
        attention.attend[tokens * layout["GROUP"] // tile.rows + sequences, heads.kv_heads, shares](
            queries,
            rotated,
            sinks,
            cache,
            paging.starts,
            paging.positions,
            paging.sequence_ids,
            paging.tables,
            out,
            partial,
            sequences,
            paging.tables.stride(0),
            spans,
            scale * math.log2(math.e),
            SPAN=SPAN_TOKENS,
            ROWS=tile.rows,
            KEYS=tile.columns,
            WINDOW=heads.window,
            ROTARY=rotary,
            PADDED_ROTARY=_padded(rotary, least=16),
            num_warps=tile.warps,
            num_stages=tile.most_stages,
            **layout,
            **_UNFUSED,
        )
        if spans:
            attention.fold_spans[tokens, _divide_up(heads.query_heads, _FOLD_ROWS)](
                partial,
                sinks,
                paging.positions,
                out,
                spans,
                QUERY_HEADS=heads.query_heads,
                DIM=heads.dim,
                PADDED_DIM=padded_dim,
                SPAN=SPAN_TOKENS,
                ROWS=_FOLD_ROWS,
                **_UNFUSED,
            )
        return out

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _product(self, outputs: int, inputs: int, tile: Tile, quantization: Quantization) -> dict[str, Any]:
        return {
            "BITS": quantization.bits,
            "GROUP": quantization.group,
            "FLOATS": quantization.floats,
            "OUTPUTS": outputs,
            "INPUTS": inputs,
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "DEPTH": tile.depth,
            "num_warps": tile.warps,
            "num_stages": tile.stages(self.dtype, self._shared_bytes),
            **_UNFUSED,
        }


def _cache_layout(heads: Heads) -> dict[str, int]:
    return {
        "KV_HEADS": heads.kv_heads,
        "GROUP": heads.query_heads // heads.kv_heads,
        "DIM": heads.dim,
        "PADDED_DIM": _padded(heads.dim, least=16),  # the least that a dot takes
        "BLOCK": BLOCK_TOKENS,
    }
