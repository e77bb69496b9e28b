"""Causal attention over a paged cache: one kernel, and one formula, for prefill and decode.

Each span of keys, from one fixed absolute position to the next, gets a softmax of its own, and the spans are folded
first to last. A program either folds its spans itself, or shares them with other programs and leaves the folding to
`fold_spans`: the arithmetic is the same. A key that a row may not see has a weight of exactly 0, and changes no sum.

The cache is [block, KV head, keys or values, token, D]. A cache of latents is [block, token, D + ROTARY]: a row is
every head's key, and its first D elements are the value.
"""

import triton
import triton.language as tl

_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is 0


@triton.jit
def _fold(
    most: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    span_most: tl.tensor,
    span_total: tl.tensor,
    span_sums: tl.tensor,
) -> tl.tuple:
    both = tl.maximum(most, span_most)
    old, new = tl.exp2(most - both), tl.exp2(span_most - both)
    return both, total * old + span_total * new, sums * old[:, None] + span_sums * new[:, None]


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tuple:
    """For each row: its highest score, the total of its weights, and its weighted sum of values."""
    most = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return most, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, PADDED_DIM), tl.float32)


@triton.jit
def _result(most: tl.tensor, total: tl.tensor, sums: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if sinks is not None:
        sink = tl.load(sinks + heads) * 1.4426950408889634
        most, total, sums = _fold(most, total, sums, sink, tl.full(total.shape, 1.0, tl.float32), tl.zeros_like(sums))
    return sums / total[:, None]


@triton.jit
def _find_sequence(starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Sequence s owns the tiles from starts[s] * GROUP // ROWS + s on, which leaves each enough."""
    sequence = -1
    for first in range(0, sequences, 256):
        others = first + tl.arange(0, 256)
        first_tiles = tl.load(starts + others, others < sequences, 0) * GROUP // ROWS + others
        sequence += tl.sum(((others < sequences) & (first_tiles <= tl.program_id(0))).to(tl.int32), 0)
    return sequence


@triton.jit(
    do_not_specialize=["sequences", "blocks_stride", "most_spans"],
    do_not_specialize_on_alignment=["starts", "positions", "sequence_ids", "blocks"],
)
def attend(
    queries: tl.tensor,
    rotated: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    sequence_ids: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    sequences: tl.tensor,
    blocks_stride: tl.tensor,
    most_spans: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
) -> None:
    """The grid is (tile, KV head, share of the spans). `scale` includes log2(e).

    If `most_spans` is not 0, results go to `spans`, [T * H, most_spans, PADDED_DIM + 4], in place of `out`. A WINDOW
    takes no shares.
    """
    kv_head = tl.program_id(1)
    sequence = _find_sequence(starts, sequences, GROUP, ROWS)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    first_row = (tl.program_id(0) - start * GROUP // ROWS - sequence) * ROWS
    if first_row >= (end - start) * GROUP:
        return
    rows = first_row + tl.arange(0, ROWS)
    tokens = start + rows // GROUP
    present = tokens < end
    heads = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    lengths = tl.load(positions + tokens, present, 0) + 1
    longest = tl.max(lengths, 0)
    dims = tl.arange(0, PADDED_DIM)
    offsets = heads[:, None] * DIM + dims[None, :]
    wanted = present[:, None] & (dims[None, :] < DIM)
    query = tl.load(queries + offsets, wanted, 0.0)
    blocks += tl.load(sequence_ids + sequence).to(tl.int64) * blocks_stride
    if ROTARY:
        turns = tl.arange(0, PADDED_ROTARY)[None, :]
        turned = tl.load(rotated + heads[:, None] * ROTARY + turns, present[:, None] & (turns < ROTARY), 0.0)
    earliest = tl.maximum(tl.min(tl.where(present, lengths, longest), 0) - WINDOW, 0) if WINDOW else 0

    most, total, sums = _nothing_seen(ROWS, PADDED_DIM)
    for span in range(earliest // SPAN + tl.program_id(2), tl.cdiv(longest, SPAN), tl.num_programs(2)):
        span_most, span_total, span_sums = _nothing_seen(ROWS, PADDED_DIM)
        span_start = tl.maximum(span * SPAN, earliest // KEYS * KEYS)
        for first_key in range(span_start, tl.minimum(span * SPAN + SPAN, longest), KEYS):
            keys = first_key + tl.arange(0, KEYS)
            held = (keys < longest) & (keys >= earliest)
            block = tl.load(blocks + keys // BLOCK, held, 0).to(tl.int64)
            if ROTARY:
                entries = cache + (block * BLOCK + keys % BLOCK)[:, None] * (DIM + ROTARY)
            else:
                entries = cache + ((block * KV_HEADS + kv_head) * 2 * BLOCK + keys % BLOCK)[:, None] * DIM
            written = held[:, None] & (dims[None, :] < DIM)
            values = tl.load(entries + dims[None, :], written, 0.0)
            scores = tl.dot(query, tl.trans(values), input_precision="ieee")
            if ROTARY:
                tails = tl.load(entries + DIM + turns, held[:, None] & (turns < ROTARY), 0.0)
                scores = tl.dot(turned, tl.trans(tails), scores, input_precision="ieee")
            else:
                values = tl.load(entries + BLOCK * DIM + dims[None, :], written, 0.0)
            seen = keys[None, :] < lengths[:, None]
            if WINDOW:
                seen &= keys[None, :] >= lengths[:, None] - WINDOW
            scores = tl.where(seen, scores * scale, float("-inf"))
            highest = tl.maximum(span_most, tl.max(scores, 1))
            shrink, weights = tl.exp2(span_most - highest), tl.exp2(scores - highest[:, None])
            span_sums = tl.dot(weights.to(values.dtype), values, span_sums * shrink[:, None], input_precision="ieee")
            span_total = span_total * shrink + tl.sum(weights, 1)
            span_most = highest
        if most_spans > 0:
            results = spans + (heads * most_spans + span) * (PADDED_DIM + 4)
            tl.store(results[:, None] + dims[None, :], span_sums, present[:, None])
            tl.store(results + PADDED_DIM, span_most, present)
            tl.store(results + PADDED_DIM + 1, span_total, present)
        else:
            most, total, sums = _fold(most, total, sums, span_most, span_total, span_sums)
    if most_spans == 0:
        result = _result(most, total, sums, sinks, kv_head * GROUP + rows % GROUP)
        tl.store(out + offsets, result.to(out.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=["most_spans"], do_not_specialize_on_alignment=["positions"])
def fold_spans(
    spans: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    most_spans: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (token, run of ROWS heads)."""
    token = tl.program_id(0)
    heads = token.to(tl.int64) * QUERY_HEADS + tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), QUERY_HEADS - 1)
    dims = tl.arange(0, PADDED_DIM)
    most, total, sums = _nothing_seen(ROWS, PADDED_DIM)
    for span in range(tl.load(positions + token) // SPAN + 1):
        results = spans + (heads * most_spans + span) * (PADDED_DIM + 4)
        span_most, span_total = tl.load(results + PADDED_DIM), tl.load(results + PADDED_DIM + 1)
        most, total, sums = _fold(most, total, sums, span_most, span_total, tl.load(results[:, None] + dims[None, :]))
    result = _result(most, total, sums, sinks, heads % QUERY_HEADS).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * DIM + dims[None, :], result, dims[None, :] < DIM)
