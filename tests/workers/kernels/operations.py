"""Runs an operation on any kernel set from plain tensors, hiding the set's own layouts."""

import itertools
import random
from typing import NamedTuple

import torch

from bench.harness.random_weights import random_expert
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernels import formats
from moesaic.workers.kernels.formats import Activation, ExpertFormat, Quantization
from moesaic.workers.kernels.interface import ExpertTable, Paging

# Groups of one block, of several and of a whole row; and one expert with both widths of level.
INT4 = ExpertFormat(160, 96, Quantization(4, 32, False, "bfloat16", True), Quantization(4, 96, zeros=True))
INT8 = ExpertFormat(128, 192, Quantization(8, 128, zeros=True), Quantization(8, 32, False, "bfloat16", True))
MIXED = ExpertFormat(64, 32, Quantization(4, 64, False, "float16"), Quantization(8, 32, False, "float16", True))
FP8 = ExpertFormat(128, 96, Quantization(8, 128, True), Quantization(8, 32, True))
FP8_BLOCKS = ExpertFormat(608, 96, Quantization(8, 32, True, shared=True), Quantization(8, 96, True, shared=True))
MXFP4 = ExpertFormat(96, 32, formats.MXFP4, formats.MXFP4, Activation("gpt_oss", 0.7, 1.702), biased=True)
NVFP4 = ExpertFormat(160, 96, formats.NVFP4, formats.NVFP4)
UNGATED = ExpertFormat(96, 160, Quantization(4, 32), Quantization(8, 32), Activation("relu2"))
LATENT_EPS = 0.1


class Latent(NamedTuple):
    heads: int
    rank: int
    rotary: int


def random_experts(count, form, dtype):
    return [random_expert(form, dtype) for _ in range(count)]


def uneven_rows(tokens, width, dtype=torch.bfloat16):
    """Their sizes differ by token and by column, so that one scale for all would lose the small ones."""
    sizes = 4.0 ** torch.randint(-6, 2, (tokens, width // 32, 1))
    return (torch.randn(tokens, width // 32, 32) * sizes).flatten(1).to(dtype)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm(dim=1) / expected.norm(dim=1)).max()


def random_ids(tokens, experts, top_k):
    """Distinct experts for each token, with a quarter of them left out."""
    ids = torch.rand(tokens, experts).argsort()[:, :top_k].int()
    return ids.masked_fill(torch.rand(tokens, top_k) < 0.25, -1).contiguous()


def expert_table(kernels, form, experts):
    blobs = torch.full((len(experts), kernels.expert_bytes(form)), 255, dtype=torch.uint8)
    slots = torch.arange(len(experts), dtype=torch.int32).flip(0)
    for slot, weights in zip(slots, experts, strict=True):
        kernels.pack_expert(form, weights, blobs[slot])
    return ExpertTable(blobs, slots, form)


def run_experts(kernels, table, rows, ids):
    out = torch.empty(int((ids >= 0).sum()), rows.shape[1], dtype=rows.dtype)
    kernels.experts(rows, ids, table, out)
    return out


def rotations_for(heads, length):
    pairs = heads.rotary // 2 if isinstance(heads, Latent) else heads.dim // (2 + bool(heads.window))
    angles = torch.arange(length)[:, None] * torch.linspace(1, 0.01, pairs)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def attention_scale(heads):
    return 2 / (heads.rank + heads.rotary if isinstance(heads, Latent) else heads.dim) ** 0.5


def sinks_for(heads):
    return torch.linspace(-2, 6, heads.query_heads) if heads.window else None


def latent_norm(shape):
    return torch.linspace(0.5, 1, shape.rank)


def int8_block_bytes(heads):
    widths = [heads.rank, heads.rotary] if isinstance(heads, Latent) else [heads.dim] * 2 * heads.kv_heads
    return BLOCK_TOKENS * sum(map(formats.int8_part_bytes, widths))


def run_attention(kernels, heads, sequences, cuts, int8=False):
    """RoPE and attention over each sequence's inputs, in steps that begin at `cuts`.

    With a window, heads also have sinks, and only a part of them rotates.
    """
    counts = [blocks_for(len(qkv)) for qkv in sequences]
    free = random.Random(0).sample(range(sum(counts)), sum(counts))
    tables = [[free.pop() for _ in range(count)] + [0] * (max(counts) - count) for count in counts]
    # A recycled block holds its last owner's values, which must not show.
    is_latent = isinstance(heads, Latent)
    block_shape = (BLOCK_TOKENS, heads.rank + heads.rotary) if is_latent else kernels.block_shape(heads)
    block_shape = (int8_block_bytes(heads),) if int8 else block_shape
    stale = -1 if int8 else torch.nan  # two such bytes are a NaN as a scale
    cache = torch.full((sum(counts), *block_shape), stale, dtype=torch.int8 if int8 else kernels.dtype)
    longest = max(map(len, sequences))
    rotations = rotations_for(heads, longest)

    results = [[] for _ in sequences]
    for start, end in itertools.pairwise([*(cut for cut in cuts if cut < longest), longest]):
        spans = {s: range(start, min(end, len(qkv))) for s, qkv in enumerate(sequences) if start < len(qkv)}
        tokens = [(s, position) for s, span in spans.items() for position in span]
        fields = (
            [position for _, position in tokens],
            [tables[s][position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS for s, position in tokens],
            [0, *itertools.accumulate(map(len, spans.values()))],
            list(spans),
            tables,
        )
        paging = Paging(*(torch.tensor(field, dtype=torch.int32) for field in fields))
        qkv = torch.stack([sequences[s][position] for s, position in tokens])
        out = attention_step(kernels, heads, qkv, rotations, paging, cache)
        for s, span in spans.items() if not is_latent and heads.window else ():
            cache[tables[s][: max(span.stop + 1 - heads.window, 0) // BLOCK_TOKENS]] = stale  # they are freed
        for (s, _), row in zip(tokens, out, strict=True):
            results[s].append(row)
    return [torch.stack(rows) for rows in results]


def attention_step(kernels, heads, qkv, rotations, paging, cache):
    if isinstance(heads, Latent):
        return _latent_step(kernels, heads, qkv, rotations, paging, cache)
    queries = kernels.rope(qkv, heads, rotations, paging, cache)
    return kernels.attend(queries, heads, attention_scale(heads), paging, cache, sinks_for(heads))


def _latent_step(kernels, shape, inputs, rotations, paging, cache):
    widths = [shape.heads * shape.rank, shape.heads * shape.rotary, shape.rank + shape.rotary]
    absorbed, queries, latents = (part.contiguous() for part in inputs.split(widths, dim=1))
    rotated = kernels.rope_latent(queries, latents, latent_norm(shape), LATENT_EPS, rotations, paging, cache)
    parts = (part.to(kernels.dtype).view(len(inputs), shape.heads, -1) for part in (absorbed, rotated))
    return kernels.attend_latent(*parts, attention_scale(shape), paging, cache)


def random_sequences(heads, lengths):
    if isinstance(heads, Latent):
        return [torch.randn(length, (heads.heads + 1) * (heads.rank + heads.rotary)) for length in lengths]
    return [torch.randn(length, (heads.query_heads + 2 * heads.kv_heads) * heads.dim) for length in lengths]
