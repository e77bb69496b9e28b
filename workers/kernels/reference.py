"""The operations in plain torch: the definition that other kernel sets are tested against.

They run anywhere, slowly. Reductions take one token at a time on one thread, because torch picks its order of
summation by the shape of the whole tensor and by the thread count.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernels.extensions import SomeExtension
from moesaic.workers.kernels.formats import Activation, ExpertFormat, Heads, Quantization, Routing
from moesaic.workers.kernels.int8_cache import read_parts, store_parts
from moesaic.workers.kernels.interface import ABSENT, LATER, ExpertTable, Matrix, Paging, Quantized
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.kernels.quantized import compact, dequantize, expand, int8_values, to_fp8

NAME = "reference"


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Setting this once for the process is not enough: BLAS keeps a count for each calling thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@on_one_thread()
def each_row(rows: Tensor, width: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to a float32 copy of each row. The copy gives every row the same alignment."""
    results = torch.empty(len(rows), width)
    for row, result in zip(rows, results, strict=True):
        result.copy_(function(row.to(torch.float32, copy=True)))
    return results


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    return each_row(rows, len(weight), weight.to(torch.float32, copy=True).mv)


def rms_norm(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    return each_row(rows, len(weight), lambda row: row * torch.rsqrt(row.square().mean() + eps)) * weight


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """[T, heads, D] by [T, R]."""
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _store_entries(cache: Tensor, slots: Tensor, parts: Sequence[Tensor]) -> None:
    if cache.dtype is torch.int8:
        store_parts(cache, slots, parts)
    else:
        cache.view(len(cache) * BLOCK_TOKENS, -1)[slots] = torch.cat(list(parts), dim=1).to(cache.dtype)


def _seen_entries(paging: Paging, cache: Tensor, widths: Sequence[int], window: int = 0) -> Iterator[Tensor]:
    """For each token, the cache's entries that it attends to. An entry has parts of these widths."""
    for blocks, (start, end) in zip(paging.tables[paging.sequence_ids], pairwise(paging.starts.tolist()), strict=True):
        for length in (paging.positions[start:end] + 1).tolist():
            held = cache[blocks[: blocks_for(length)]]
            entries = read_parts(held, widths) if cache.dtype is torch.int8 else held.reshape(-1, sum(widths))
            yield entries[:length][-window:].to(torch.float32, copy=True)


def _activate(sums: Tensor, activation: Activation) -> Tensor:
    """`sums` are the results of the gate matrix, if there is one, and then of the up matrix."""
    if not activation.is_gated:
        return sums.relu().square()
    gate, up = sums.chunk(2, dim=1)
    if limit := activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.kind == "gpt_oss":
        return gate * each_row(gate * activation.alpha, gate.shape[1], torch.sigmoid) * (up + 1)
    return each_row(gate, gate.shape[1], silu if activation.kind == "silu" else partial(gelu, approximate="tanh")) * up


class ReferenceKernels:
    """The kernel set in plain torch."""

    device = CPU

    def __init__(self, dtype: torch.dtype, activations: str = "model") -> None:
        self.name = NAME + {"fp8": " (FP8 activations)", "int8": " (int8 activations)"}.get(activations, "")
        self.dtype = dtype
        self.rounds_to_fp8 = activations == "fp8"
        self._rounds_to_int8 = activations == "int8"

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, heads: int = 1, quantized: Quantized | None = None
    ) -> Matrix:
        return Matrix.of(weight, weight, bias, heads, quantized)

    def expert_bytes(self, form: ExpertFormat) -> int:
        return sum(form.part_bytes(self.dtype.itemsize))

    def pack_expert(self, form: ExpertFormat, parts: Sequence[Tensor], blob: Tensor) -> None:
        *firsts, down = parts[: form.activation.matrices]
        first = compact(torch.cat(firsts), form.gated, form.width) if form.gated else torch.cat(firsts)
        down = compact(down, form.down, form.inner) if form.down else down
        packed = first, down, *parts[form.activation.matrices :]
        torch.cat([part.contiguous().view(torch.uint8).flatten() for part in packed], out=blob)

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        return (BLOCK_TOKENS, 2, heads.kv_heads, heads.dim)

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        return matrix.data[ids].float()

    def new_rows(self, count: int, width: int) -> Tensor:
        return torch.empty(count, width, dtype=self.dtype)

    def linear(self, rows: Tensor, matrix: Matrix, rounded: bool = False) -> Tensor:
        if matrix.parts:
            return torch.cat([self.linear(rows, part, rounded) for part in matrix.parts], dim=1)
        weight = self._values(matrix.data, matrix.quantization, matrix.inputs)
        pieces = (own if matrix.order is None else own[:, matrix.order] for own in rows.chunk(matrix.heads, dim=1))
        inputs = [self._as_input(own, matrix.quantization, matrix.inputs) for own in pieces]
        product = torch.cat(list(map(_product, inputs, weight.chunk(matrix.heads))), dim=1)
        return (product if matrix.bias is None else product + matrix.bias).to(self.dtype if rounded else torch.float32)

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        residual += delta * scale
        return rms_norm(residual, weight, eps).to(self.dtype)

    def norm_heads(self, qkv: Tensor, heads: Heads, weights: Sequence[Tensor], eps: float, clip: float) -> None:
        widths = [count * heads.dim for count in (heads.query_heads, heads.kv_heads, heads.kv_heads)]
        for part, weight in zip(torch.split(qkv, widths, dim=1), weights, strict=False):
            part.copy_(rms_norm(part.reshape(-1, len(weight)), weight, eps).view(part.shape))
        if clip:
            qkv.clamp_(-clip, clip)

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        counts = [heads.query_heads, heads.kv_heads, heads.kv_heads]
        rotations = rotations[paging.positions]
        queries, keys, values = torch.split(qkv.view(len(qkv), -1, heads.dim), counts, dim=1)
        _store_entries(cache, paging.slots, [*rotate(keys, rotations).unbind(1), *values.unbind(1)])
        return rotate(queries, rotations).flatten(1).to(self.dtype)

    @on_one_thread()
    def attend(
        self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        out = torch.empty_like(queries)
        for token, seen in enumerate(_seen_entries(paging, cache, [heads.dim] * 2 * heads.kv_heads, heads.window)):
            entries = seen.view(-1, 2, heads.kv_heads, heads.dim)
            query = queries[token].to(torch.float32, copy=True).view(heads.kv_heads, -1, heads.dim)
            scores = torch.einsum("ghd,tgd->ght", query, entries[:, 0]) * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(heads.kv_heads, -1, 1)], dim=-1)
            out[token] = torch.einsum("ght,tgd->ghd", scores.softmax(-1)[..., : len(entries)], entries[:, 1]).flatten()
        return out

    def some_heads(self, paging: Paging, cache: Tensor, part: int, parts: int) -> tuple[Paging, Tensor]:
        return paging, cache.chunk(parts, dim=3)[part]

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
        rotations = rotations[paging.positions]
        latent, key = latents.tensor_split([len(norm)], dim=1)
        _store_entries(cache, paging.slots, [rms_norm(latent, norm, eps), rotate(key[:, None], rotations)[:, 0]])
        return rotate(queries.view(len(queries), -1, key.shape[1]), rotations).flatten(1).to(self.dtype)

    @on_one_thread()
    def attend_latent(self, absorbed: Tensor, rotated: Tensor, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        out = torch.empty_like(absorbed)
        for token, entries in enumerate(_seen_entries(paging, cache, [absorbed.shape[2], rotated.shape[2]])):
            scores = torch.cat([absorbed[token], rotated[token]], dim=1).float() @ entries.T * scale
            out[token] = scores.softmax(-1) @ entries[:, : absorbed.shape[2]]
        return out.flatten(1)

    def gate(self, rows: Tensor, matrix: Matrix, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits = self.linear(rows, matrix)
        scores = each_row(logits, matrix.outputs, torch.sigmoid if routing.sigmoid else lambda row: row.softmax(0))
        merits = (scores if routing.sigmoid else logits) + (0 if bias is None else bias)
        grouped = torch.unflatten(merits, 1, (routing.groups, -1))
        totals = grouped.sort(descending=True).values[..., : 1 + routing.sigmoid].sum(2)
        left_out = totals.sort(descending=True, stable=True).indices[:, routing.top_groups :]
        grouped[torch.arange(len(rows))[:, None], left_out] = -torch.inf
        ids = merits.sort(descending=True, stable=True).indices[:, : routing.top_k]
        weights = scores.gather(1, ids)
        if routing.normalizes:
            weights = each_row(weights, routing.top_k, lambda row: row / (row.sum() + 1e-20))
        return ids.int().contiguous(), weights * routing.scale

    def store_ids(self, table: Tensor, slots: Tensor, ids: Tensor) -> None:
        table[slots] = ids

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable, out: Tensor) -> int:
        tokens, ranks = torch.nonzero(ids >= 0, as_tuple=True)
        wanted = ids[tokens, ranks]
        if len(wanted) != len(out):
            raise ValueError(f"{len(wanted)} pairs came for {len(out)} outputs")
        form = table.format
        used = 0
        for expert in sorted(set(wanted.tolist())):
            if expert >= len(table.slots) or table.slots[expert] == ABSENT:
                raise ValueError(f"expert {expert} is not held here")
            if table.slots[expert] == LATER:
                continue
            pairs = torch.nonzero(wanted == expert)[:, 0]
            gated, down, order, biases = self._unpack_expert(form, table.blobs[int(table.slots[expert])])
            own = rows[tokens[pairs]][:, order] if form.ordered else rows[tokens[pairs]]
            sums = _product(self._as_input(own, form.gated, form.width), gated) + biases[: form.first_outputs]
            hidden = self._as_input(_activate(sums, form.activation).to(self.dtype), form.down, form.inner)
            out[pairs] = (_product(hidden, down) + biases[form.first_outputs :]).to(self.dtype)
            used += 1
        return used

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros(len(order), outputs.shape[1])
        for k in range(order.shape[1]):
            total += outputs[order[:, k]].float() * weights[:, k, None]
        return total

    def extension(self, definition: type[SomeExtension]) -> SomeExtension:
        return definition(self)

    def rest(self) -> None:
        pass

    def _as_input(self, rows: Tensor, quantization: Quantization | None, inputs: int) -> Tensor:
        """The values that a matrix in this form is multiplied with."""
        if quantization and self._takes_int8(quantization):
            return int8_values(rows, quantization.row_group)
        if not (self.rounds_to_fp8 and quantization and quantization.is_fp8):
            return rows
        own = quantization.of_fp8_rows
        return dequantize(rows if rows.dtype is torch.int32 else to_fp8(rows, own), own, inputs)

    def _values(self, matrix: Tensor, quantization: Quantization | None, inputs: int) -> Tensor:
        if not quantization:
            return matrix
        values = dequantize(matrix, quantization, inputs)
        return values.to(self.dtype) if quantization.rounded and not self._takes_int8(quantization) else values

    def _takes_int8(self, quantization: Quantization) -> bool:
        return self._rounds_to_int8 and not quantization.floats

    def _unpack_matrix(self, octets: Tensor, quantization: Quantization | None, outputs: int, inputs: int) -> Tensor:
        if not quantization:
            return octets.view(self.dtype).view(outputs, inputs)
        return self._values(expand(octets.view(torch.int32), quantization, outputs, inputs), quantization, inputs)

    def _unpack_expert(self, form: ExpertFormat, blob: Tensor) -> tuple[Tensor, ...]:
        gated, down, order, biases = map(torch.clone, torch.split(blob, list(form.part_bytes(self.dtype.itemsize))))
        gated = self._unpack_matrix(gated, form.gated, form.first_outputs, form.width)
        down = self._unpack_matrix(down, form.down, form.width, form.inner)
        biases = biases.view(torch.float32) if form.biased else torch.zeros(form.first_outputs + form.width)
        return gated, down, order.view(torch.int32), biases
