"""The operations in plain torch: the definition that other kernel sets are tested against.

They run anywhere, slowly. Reductions take one token at a time, because torch picks its order of summation by
the shape of the whole tensor.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu

from moesaic.protos.blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import ABSENT, LATER, ExpertTable, Heads, Matrix, Paging
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.kernels.quantized import dequantize


def _each_row(rows: Tensor, width: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to a float32 copy of each row. The copy gives every row the same alignment."""
    results = torch.empty(len(rows), width)
    for row, result in zip(rows, results, strict=True):
        result.copy_(function(row.to(torch.float32, copy=True)))
    return results


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    return _each_row(rows, len(weight), weight.to(torch.float32, copy=True).mv)


class ReferenceKernels:
    name = "reference"
    device = CPU

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weight.shape
        return Matrix(weight, outputs, inputs, None if bias is None else bias.float())

    def expert_bytes(self, form: ExpertFormat) -> int:
        return sum(form.matrix_bytes(self.dtype.itemsize))

    def pack_expert(self, form: ExpertFormat, gate: Tensor, up: Tensor, down: Tensor, blob: Tensor) -> None:
        torch.cat([gate.flatten(), up.flatten(), down.flatten()], out=blob.view(gate.dtype))

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (BLOCK_TOKENS, 2, heads.kv_heads, heads.dim)

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        return matrix.data[ids].float()

    def linear(self, rows: Tensor, matrix: Matrix) -> Tensor:
        product = _product(rows, matrix.data)
        return product if matrix.bias is None else product + matrix.bias

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        residual += delta * scale
        normed = _each_row(residual, len(weight), lambda row: row * torch.rsqrt(row.square().mean() + eps))
        return (normed * weight).to(self.dtype)

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        counts = [heads.query_heads, heads.kv_heads, heads.kv_heads]
        queries, keys, values = torch.split(qkv.view(len(qkv), -1, heads.dim), counts, dim=1)
        cos, sin = rotations[paging.positions, None].chunk(2, dim=-1)

        def rotate(head: Tensor) -> Tensor:
            low, high = head.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        cache.flatten(0, 1)[paging.slots] = torch.stack([rotate(keys), values], dim=1).to(self.dtype)
        return rotate(queries).flatten(1).to(self.dtype)

    def attend(self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        out = torch.empty_like(queries)
        for blocks, (start, end) in zip(paging.blocks, pairwise(paging.starts.tolist()), strict=True):
            for token in range(start, end):
                length = int(paging.positions[token]) + 1
                keys, values = cache[blocks[: blocks_for(length)]].flatten(0, 1)[:length].float().unbind(1)
                query = queries[token].to(torch.float32, copy=True).view(heads.kv_heads, -1, heads.dim)
                weights = torch.softmax(torch.einsum("ghd,tgd->ght", query, keys) * scale, dim=-1)
                out[token] = torch.einsum("ght,tgd->ghd", weights, values).flatten()
        return out

    def gate(self, rows: Tensor, matrix: Matrix, top_k: int) -> tuple[Tensor, Tensor]:
        logits, ids = self.linear(rows, matrix).sort(descending=True, stable=True)
        weights = _each_row(logits[:, :top_k], top_k, lambda row: row.softmax(0))
        return ids[:, :top_k].int().contiguous(), weights

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable, out: Tensor) -> int:
        tokens, ranks = torch.nonzero(ids >= 0, as_tuple=True)
        wanted = ids[tokens, ranks]
        if len(wanted) != len(out):
            raise ValueError(f"{len(wanted)} pairs came for {len(out)} outputs")
        used = 0
        for expert in sorted(set(wanted.tolist())):
            if expert >= len(table.slots) or table.slots[expert] == ABSENT:
                raise ValueError(f"expert {expert} is not held here")
            if table.slots[expert] == LATER:
                continue
            gate, up, down = self._unpack_expert(table.format, table.blobs[int(table.slots[expert])])
            pairs = torch.nonzero(wanted == expert)[:, 0]
            inputs = rows[tokens[pairs]]
            hidden = (_each_row(_product(inputs, gate), len(gate), silu) * _product(inputs, up)).to(self.dtype)
            out[pairs] = _product(hidden, down).to(self.dtype)
            used += 1
        return used

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros(len(order), outputs.shape[1])
        for k in range(order.shape[1]):
            total += outputs[order[:, k]].float() * weights[:, k, None]
        return total

    def rest(self) -> None:
        pass

    def _unpack_expert(self, form: ExpertFormat, blob: Tensor) -> tuple[Tensor, ...]:
        gated, down = blob.view(torch.int32 if form.gated else self.dtype).tensor_split(
            [form.matrix_bytes(self.dtype.itemsize)[0] // (4 if form.gated else self.dtype.itemsize)]
        )
        gated, down = gated.view(2 * form.inner, -1), down.view(form.width, -1)
        if form.gated and form.down:
            gated, down = dequantize(gated, form.gated, form.width), dequantize(down, form.down, form.inner)
        return *gated.chunk(2), down
