"""The Triton kernels that make a cache's entries, and the rule by which all the others find them."""

import triton
import triton.language as tl

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_CHUNK = tl.constexpr(1024)


@triton.jit
def _row_in(block: tl.tensor, offset: tl.tensor, COVERED: tl.constexpr) -> tl.tensor:
    return block * ((_BLOCK + COVERED - 1) // COVERED) + offset // COVERED


@triton.jit
def row_of(table: tl.tensor, entries: tl.tensor, exists: tl.tensor, COVERED: tl.constexpr) -> tl.tensor:
    """The cache's rows for some of a sequence's entries, of COVERED tokens each. Any other gets one in block 0."""
    last = ((entries + 1) * COVERED - 1).to(tl.uint32)
    return _row_in(tl.load(table + last // _BLOCK, exists, 0), (last % _BLOCK).to(tl.int32), COVERED)


@triton.jit
def load_rows(starts: tl.tensor, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PADDED_WIDTH)[None, :]
    if WIDTH == PADDED_WIDTH:
        rows = tl.load(starts[:, None] + columns)
    else:
        rows = tl.load(starts[:, None] + columns, columns < WIDTH, 0.0)
    return rows


@triton.jit(do_not_specialize=["sequences", "stride"], do_not_specialize_on_alignment=["starts", "sequence_ids"])
def find_tables(
    starts: tl.tensor, sequence_ids: tl.tensor, out: tl.tensor, sequences: tl.tensor, stride: tl.tensor
) -> None:
    """Program t writes how far into the block tables that of token t begins."""
    token = tl.program_id(0)
    sequence = -1
    for first in range(0, sequences, _CHUNK):
        others = first + tl.arange(0, _CHUNK)
        sequence += tl.sum((tl.load(starts + others, others < sequences, token + 1) <= token).to(tl.int32), 0)
    tl.store(out + token, tl.load(sequence_ids + sequence).to(tl.int64) * stride)


@triton.jit
def _weighted(
    normed: tl.tensor, weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if weight is not None:
        normed *= tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        normed += tl.load(bias + columns, inside, 0.0)
    return normed


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rotate_heads(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    COVERED: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    FIRST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARDS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """The grid is (token, tile of heads). With `slots`, `out` is a cache whose entries cover so many tokens each."""
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(positions + token) + 1
    if length % COVERED == 0:
        heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        columns = tl.arange(0, PADDED_DIM)[None, :]
        turns = columns - FIRST
        is_turning = (turns >= 0) & (turns < ROTARY)
        if INTERLEAVED:
            is_low, pairs = turns % 2 == 0, turns // 2
            partners = columns + tl.where(is_low, 1, -1)
        else:
            is_low, pairs = turns < ROTARY // 2, turns % (ROTARY // 2)
            partners = columns + tl.where(is_low, ROTARY // 2, -(ROTARY // 2))

        starts, inside = source + (token * HEADS + heads) * DIM, (heads < HEADS) & (columns < DIM)
        own = tl.load(starts + columns, inside, 0.0).to(tl.float32)
        other = tl.load(starts + partners, inside & is_turning, 0.0).to(tl.float32)
        if bias is not None:
            mean = tl.sum(own, 1)[:, None] / DIM
            own, other = tl.where(inside, own - mean, 0.0), other - mean
        if EPS > 0:
            factor = tl.rsqrt(tl.sum(own * own, 1)[:, None] / DIM + EPS)
            own, other = own * factor, other * factor
        own = _weighted(own, weight, bias, columns, columns < DIM)
        other = _weighted(other, weight, bias, partners, is_turning)

        cosines = rotations + (length - COVERED).to(tl.int64) * ROTARY + pairs
        cos, sin = tl.load(cosines, is_turning, 1.0), tl.load(cosines + ROTARY // 2, is_turning, 0.0)
        sin = tl.where(is_low, sin, -sin) if BACKWARDS else tl.where(is_low, -sin, sin)
        if slots is None:
            rows = token * HEADS + heads
        else:
            slot = tl.load(slots + token).to(tl.int64)
            rows = _row_in(slot // _BLOCK, slot % _BLOCK, COVERED) + heads
        tl.store(out + rows * DIM + columns, (own * cos + other * sin).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize_on_alignment=["positions", "blocks"])
def pool(
    pending: tl.tensor,
    biases: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (token, run of columns). `pending` already has the step's tokens."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    length = tl.load(positions + token) + 1
    pooled = tl.zeros((COLUMNS,), tl.float32)
    if length % RATIO == 0:
        places = tl.arange(0, PADDED_TOKENS)
        earlier = length - GROUPS * RATIO + places
        exists = (earlier >= 0) & (earlier < length)
        rows = row_of(blocks + tl.load(tables + token), earlier, exists, 1).to(tl.int64)
        parts = (places // RATIO * DIM)[:, None] + columns[None, :]
        starts = pending + rows[:, None] * (2 * GROUPS * DIM) + parts
        inside = exists[:, None] & (columns < DIM)[None, :]
        gates = tl.load(starts + GROUPS * DIM, inside, 0.0)
        gates += tl.load(biases + (places % RATIO * GROUPS * DIM)[:, None] + parts, inside, 0.0)
        gates = tl.where(exists[:, None], gates, float("-inf"))
        weights = tl.exp(gates - tl.max(gates, 0)[None, :])
        pooled = tl.sum(weights * tl.load(starts, inside, 0.0), 0) / tl.sum(weights, 0)
    tl.store(out + token * DIM + columns, pooled, columns < DIM)
