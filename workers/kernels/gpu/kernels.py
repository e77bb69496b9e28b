"""The kernel set that launches the Triton kernels. Nothing here reads a tensor's values, or waits for the GPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, float32, int32

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels.extensions import SomeExtension, load_extension
from moesaic.workers.kernels.formats import ExpertFormat, Heads, Quantization, Routing
from moesaic.workers.kernels.gpu import rowwise
from moesaic.workers.kernels.gpu.launch_attention import attend, cache_layout
from moesaic.workers.kernels.gpu.launch_products import Multiplier
from moesaic.workers.kernels.gpu.launching import UNFUSED, divide_up, padded
from moesaic.workers.kernels.gpu.tiles import TileTable
from moesaic.workers.kernels.head_parts import part_of_blocks
from moesaic.workers.kernels.interface import DeviceCall, ExpertTable, Matrix, Paging, Quantized
from moesaic.workers.kernels.quantized import compact, levels_and_sides

_ROPE_HEADS, _ROPE_ELEMENTS = 64, 64 * 256  # the most for one program
_COMBINE_COLUMNS = 512


def _interleave(matrices: Sequence[Tensor], quantization: Quantization | None, inputs: int, octets: Tensor) -> None:
    """Lay out one matrix whose rows are taken from these in turn."""
    pieces = [levels_and_sides(own, quantization, inputs) if quantization else (own,) for own in matrices]
    for alike in zip(*pieces, strict=True):
        size_bytes = sum(piece.nbytes for piece in alike)
        room = octets[:size_bytes].view(alike[0].dtype).view(len(alike[0]), len(alike), -1)
        for turn, piece in enumerate(alike):
            room[:, turn].copy_(piece)
        octets = octets[size_bytes:]


class TritonKernels:
    """The kernel set for GPUs. It also implements `DeviceKernels`."""

    def __init__(
        self, name: str, dtype: torch.dtype, device: torch.device, tiles: TileTable, rounds_to_fp8: bool = False
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.device = device
        self.rounds_to_fp8 = rounds_to_fp8
        self.tiles = tiles
        self._multiplier = Multiplier(tiles, dtype, rounds_to_fp8)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, heads: int = 1, quantized: Quantized | None = None
    ) -> Matrix:
        data = compact(weight, quantized.quantization, quantized.inputs) if quantized else weight
        return Matrix.of(data.to(self.device), weight, bias, heads, quantized)

    def expert_bytes(self, form: ExpertFormat) -> int:
        return self._multiplier.expert_bytes(form)

    def pack_expert(self, form: ExpertFormat, parts: Sequence[Tensor], blob: Tensor) -> None:
        """Gate and up rows alternate, so that one tile holds both factors of a hidden element."""
        *firsts, down = parts[: form.activation.matrices]
        if extras := [own.view(int32) for own in parts[form.activation.matrices :]]:
            blob.view(int32)[-sum(map(len, extras)) :].copy_(torch.cat(extras))
        _interleave(firsts, form.gated, form.width, blob)
        _interleave([down], form.down, form.inner, blob[form.part_bytes(self.dtype.itemsize)[0] :])

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (heads.kv_heads, 2, BLOCK_TOKENS, heads.dim)

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        return matrix.data.index_select(0, ids).float()

    def new_rows(self, count: int, width: int) -> Tensor:
        return self._empty(self.dtype, count, width)

    def linear(self, rows: Tensor, matrix: Matrix, rounded: bool = False) -> Tensor:
        return self._multiplier.linear(rows, matrix, rounded)

    def to_fp8(self, rows: Tensor, quantization: Quantization) -> Tensor:
        return self._multiplier.to_fp8(rows, quantization)

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = self._empty(self.dtype, tokens, width)
        warps = min(max(padded(width) // 256, 1), 8)  # two warps that held one element would race to update it
        rowwise.add_norm[(tokens,)](
            residual, delta, weight, out, scale, eps, width, padded(width), num_warps=warps, **UNFUSED
        )
        return out

    def norm_heads(self, qkv: Tensor, heads: Heads, weights: Sequence[Tensor], eps: float, clip: float) -> None:
        first = 0
        limit = clip or math.inf
        counts = [heads.query_heads, heads.kv_heads] + ([heads.kv_heads] if clip or len(weights) > 2 else [])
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
                padded(length),
                num_warps=1 if length <= 256 else 2,
                **UNFUSED,
            )
            first += count * heads.dim

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        queries = self._empty(self.dtype, len(qkv), heads.query_heads * heads.dim)
        group = padded(heads.query_heads // heads.kv_heads)
        tokens = max(min(_ROPE_HEADS, _ROPE_ELEMENTS // padded(heads.dim)) // group, 1)
        rowwise.rope[divide_up(len(qkv), tokens), heads.kv_heads](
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
            BLOCK=BLOCK_TOKENS,
            **cache_layout(heads),
            **UNFUSED,
        )
        return queries

    def attend(
        self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        return attend(self.tiles, queries, None, heads, scale, paging, cache, sinks)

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
        rank, rotary = len(norm), rotations.shape[1]
        rotated = torch.empty_like(queries, dtype=self.dtype)
        heads = queries.shape[1] // rotary
        rowwise.rope_latent[(len(queries),)](
            *(queries, latents, norm, rotations, paging.positions, paging.slots, cache, rotated, eps),
            *(heads, padded(heads), rank, padded(rank), rotary, padded(rotary), BLOCK_TOKENS),
            **UNFUSED,
        )
        return rotated

    def attend_latent(self, absorbed: Tensor, rotated: Tensor, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        heads = Heads(absorbed.shape[1], 1, absorbed.shape[2])
        return attend(self.tiles, absorbed.flatten(1), rotated, heads, scale, paging, cache, None)

    def gate(self, rows: Tensor, matrix: Matrix, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits = self.linear(rows, matrix)
        tokens, experts = logits.shape
        ids, weights = (self._empty(dtype, tokens, routing.top_k) for dtype in (int32, float32))
        rowwise.route[(tokens,)](logits, bias, ids, weights, experts, padded(experts), *routing, num_warps=1, **UNFUSED)
        return ids, weights

    def store_ids(self, table: Tensor, slots: Tensor, ids: Tensor) -> None:
        table.index_copy_(0, slots.long(), ids)

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable | DeviceCall, out: Tensor) -> int:
        self._multiplier.experts(rows, ids, table, out)
        return 0

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = order.shape
        width = outputs.shape[1]
        out = self._empty(float32, tokens, width)
        rowwise.combine[tokens, divide_up(width, _COMBINE_COLUMNS)](
            outputs, order, weights, out, top_k, width, _COMBINE_COLUMNS, **UNFUSED
        )
        return out

    def extension(self, definition: type[SomeExtension]) -> SomeExtension:
        return load_extension(definition, "gpu", self)

    def rest(self) -> None:
        pass

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
