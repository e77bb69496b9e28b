"""Attention over listed entries in Triton: one formula for prefill and decode.

A token's list is its near entries and then its far ones. It is cut into at most SPANS spans, by its length alone. Each
span gets a softmax of its own, which waits in a slot, and the slots are folded first to last. In a step with many
tokens, one program does all that for a tile of a token's heads. With few, each span has a program, and `fold_listed`
follows. A slot is [ROWS, PADDED_DIM + 4]: a head's sums, then its highest score, and the total of its weights.
"""

import triton
import triton.language as tl

from moesaic.workers.kernels.gpu.tiles import SPAN_TOKENS
from moesaic.workers.kernels.sparse.gpu_entries import load_rows, row_of

_SPAN_MULTIPLE = tl.constexpr(SPAN_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is 0
FOLD_ROWS = tl.constexpr(8)


@triton.jit
def _measure(
    length: tl.tensor, WINDOW: tl.constexpr, COVERED: tl.constexpr, TOP_K: tl.constexpr, SPANS: tl.constexpr
) -> tl.tuple:
    """A token's near entries, all its entries, and those of a span. COVERED is 0 if there are no far ones."""
    near_count = tl.minimum(length, WINDOW)
    count = near_count
    if TOP_K > 0:
        count += tl.minimum(length // COVERED, TOP_K)
    elif COVERED > 0:
        count += length // COVERED
    return near_count, count, tl.cdiv(count, SPANS * _SPAN_MULTIPLE) * _SPAN_MULTIPLE


@triton.jit
def _fold(
    slots: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    first_head: tl.tensor,
    first_row: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Finish FOLD_ROWS rows of a tile. `out` is its token's."""
    rows, dims = first_row + tl.arange(0, FOLD_ROWS), tl.arange(0, PADDED_DIM)[None, :]
    heads = first_head + rows
    if sinks is None:
        most, total = tl.full((FOLD_ROWS,), _NO_SCORE, tl.float32), tl.zeros((FOLD_ROWS,), tl.float32)
    else:
        most, total = tl.load(sinks + heads, heads < HEADS, 0.0) * _LOG2_E, tl.full((FOLD_ROWS,), 1.0, tl.float32)
    sums = tl.zeros((FOLD_ROWS, PADDED_DIM), tl.float32)
    for span in range(spans):
        starts = slots + (span * ROWS + rows) * (PADDED_DIM + 4)
        span_most = tl.load(starts + PADDED_DIM)
        both = tl.maximum(most, span_most)
        old, new = tl.exp2(most - both), tl.exp2(span_most - both)
        total = total * old + tl.load(starts + PADDED_DIM + 1) * new
        sums = sums * old[:, None] + tl.load(starts[:, None] + dims) * new[:, None]
        most = both
    result = (sums * (1 / total)[:, None]).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * DIM + dims, result, (heads < HEADS)[:, None] & (dims < DIM))


@triton.jit(
    do_not_specialize=["items", "shares"], do_not_specialize_on_alignment=["positions", "near_blocks", "far_blocks"]
)
def attend_listed(
    queries: tl.tensor,
    rotated: tl.tensor,
    sinks: tl.tensor,
    near: tl.tensor,
    near_blocks: tl.tensor,
    far: tl.tensor,
    far_blocks: tl.tensor,
    selection: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    shares: tl.tensor,
    scale: tl.tensor,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    COVERED: tl.constexpr,
    TOP_K: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """The grid is any number of programs. An item is a token, a tile of heads, and one of 1 or SPANS `shares`.

    `slots` has SPANS slots for each program, or with several shares for each tile. `scale` includes log2(e).
    """
    TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    SLOT_SIZE: tl.constexpr = ROWS * (PADDED_DIM + 4)
    # Whatever the compiler moves out of a loop takes registers, and heads of 512 leave none to spare.
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        tile = item // shares
        token, first_head = tl.cast(tile // TILES, tl.int64), tile % TILES * ROWS
        length = tl.load(positions + token) + 1
        near_count, count, span_length = _measure(length, WINDOW, COVERED, TOP_K, SPANS)
        spans = tl.cdiv(count, span_length)
        own_slots = slots + tl.where(shares > 1, tile, tl.program_id(0)) * SPANS * SLOT_SIZE
        table = tl.load(tables + token)
        for span in tl.range(item % shares, spans, shares, disable_licm=True):
            heads = token * HEADS + tl.minimum(first_head + tl.arange(0, ROWS), HEADS - 1)
            query = load_rows(queries + heads * DIM, DIM, PADDED_DIM)
            if ROTARY:
                turned = load_rows(rotated + heads * ROTARY, ROTARY, PADDED_ROTARY)
            most = tl.full((ROWS,), _NO_SCORE, tl.float32)
            total = tl.zeros((ROWS,), tl.float32)
            sums = tl.zeros((ROWS, PADDED_DIM), tl.float32)
            end = tl.minimum(span * span_length + span_length, count)
            for first in tl.range(span * span_length, end, KEYS, disable_licm=True):
                places = first + tl.arange(0, KEYS)
                held = tl.minimum(places, count - 1)  # past the end the last entry is read, and has no weight
                if WINDOW > 0:
                    near_rows = row_of(near_blocks + table, length - near_count + held, held < near_count, 1)
                    entries = near + near_rows.to(tl.int64) * (DIM + ROTARY)
                if COVERED > 0:
                    ranks = tl.maximum(held - near_count, 0)
                    if TOP_K > 0:
                        far_rows = tl.load(selection + token * TOP_K + ranks)
                    else:
                        far_rows = row_of(far_blocks + table, ranks, held >= near_count, COVERED)
                    far_entries = far + far_rows.to(tl.int64) * (DIM + ROTARY)
                    entries = tl.where(held < near_count, entries, far_entries) if WINDOW > 0 else far_entries
                if (DIM + ROTARY) % 8 == 0:  # after a choice of caches the compiler no longer knows, and copies slowly
                    entries = tl.multiple_of(entries, 16)
                values = load_rows(entries, DIM, PADDED_DIM)
                scores = tl.dot(query, tl.trans(values), input_precision="ieee") * scale
                if ROTARY:
                    tails = load_rows(entries + DIM, ROTARY, PADDED_ROTARY)
                    scores += tl.dot(turned, tl.trans(tails), input_precision="ieee") * scale
                # The branch also keeps Triton from having each group of four warps compute all the scores.
                if first + KEYS > count:
                    scores = tl.where(places[None, :] < count, scores, float("-inf"))
                highest = tl.maximum(most, tl.max(scores, 1))
                shrink, weights = tl.exp2(most - highest), tl.exp2(scores - highest[:, None])
                sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
                total = total * shrink + tl.sum(weights, 1)
                most = highest
            starts = own_slots + span * SLOT_SIZE + tl.arange(0, ROWS) * (PADDED_DIM + 4)
            tl.store(starts[:, None] + tl.arange(0, PADDED_DIM)[None, :], sums)
            tl.store(starts + PADDED_DIM, most)
            tl.store(starts + PADDED_DIM + 1, total)
        if shares == 1:
            tl.debug_barrier()  # a row is written and read by different threads
            for row in range(0, tl.minimum(HEADS - first_head, ROWS), FOLD_ROWS):
                _fold(own_slots, spans, sinks, out + token * HEADS * DIM, first_head, row, HEADS, DIM, PADDED_DIM, ROWS)
            tl.debug_barrier()


@triton.jit(do_not_specialize_on_alignment=["positions"])
def fold_listed(
    sinks: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    COVERED: tl.constexpr,
    TOP_K: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """The grid is (token, run of FOLD_ROWS heads)."""
    token, head = tl.program_id(0), tl.program_id(1) * FOLD_ROWS
    _near_count, count, span_length = _measure(tl.load(positions + token) + 1, WINDOW, COVERED, TOP_K, SPANS)
    own_slots = slots + (token * ((HEADS + ROWS - 1) // ROWS) + head // ROWS) * SPANS * ROWS * (PADDED_DIM + 4)
    spans, row = tl.cdiv(count, span_length), head % ROWS
    _fold(own_slots, spans, sinks, out + token * HEADS * DIM, head - row, row, HEADS, DIM, PADDED_DIM, ROWS)
