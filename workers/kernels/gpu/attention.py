"""Causal attention over a paged cache: one kernel, and one formula, for prefill and decode.

Each span of keys gets a softmax of its own, and the spans are folded first to last. An item of work, as `spans` lists
them, folds its own spans, and `fold_spans` folds the items of a tile: the arithmetic is the same. A key that a row may
not see has a weight of exactly 0, and changes no sum.

Only the current span's sums are in registers. Those of the spans before it wait in a slot in memory, which is
[ROWS, PADDED_DIM + 4]: a row's sums, then its highest score, and the total of its weights.

The cache is [block, KV head, keys or values, token, D]. A cache of latents is [block, token, D + ROTARY]: a row is
every head's key, and its first D elements are the value. `int8_cache` has the layout of an int8 cache.
"""

import triton
import triton.language as tl

from moesaic.workers.kernels.gpu import spans
from moesaic.workers.kernels.gpu.int8_cache import load_part, part_bytes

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
def _load_rows(slot: tl.tensor, rows: tl.tensor, present: tl.tensor, PADDED_DIM: tl.constexpr) -> tl.tuple:
    """Each row's highest score, the total of its weights, and its weighted sum of values."""
    starts = slot + rows * (PADDED_DIM + 4)
    sums = tl.load(starts[:, None] + tl.arange(0, PADDED_DIM)[None, :], present[:, None], 0.0)
    return tl.load(starts + PADDED_DIM, present, 0.0), tl.load(starts + PADDED_DIM + 1, present, 1.0), sums


@triton.jit
def _store_rows(
    slot: tl.tensor, rows: tl.tensor, present: tl.tensor, most: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> None:
    PADDED_DIM: tl.constexpr = sums.shape[1]
    starts = slot + rows * (PADDED_DIM + 4)
    tl.store(starts[:, None] + tl.arange(0, PADDED_DIM)[None, :], sums, present[:, None])
    tl.store(starts + PADDED_DIM, most, present)
    tl.store(starts + PADDED_DIM + 1, total, present)


@triton.jit
def _store_result(
    out: tl.tensor,
    heads: tl.tensor,
    present: tl.tensor,
    sinks: tl.tensor,
    most: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    if sinks is not None:
        sink = tl.load(sinks + heads % QUERY_HEADS) * 1.4426950408889634
        most, total, sums = _fold(most, total, sums, sink, tl.full(total.shape, 1.0, tl.float32), tl.zeros_like(sums))
    dims = tl.arange(0, sums.shape[1])[None, :]
    result = (sums * (1 / total)[:, None]).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * DIM + dims, result, present[:, None] & (dims < DIM))


@triton.jit
def _heads_of(item: tl.tensor, rows: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """For these rows of the item's tile: the token, the place among all tokens' query heads, and whether it exists."""
    rows += tl.load(item + spans.FIRST_ROW, volatile=True)  # so that a second call keeps no register from the first
    tokens = tl.load(item + spans.START) + rows // GROUP
    heads = (tokens.to(tl.int64) * KV_HEADS + tl.program_id(1)) * GROUP + rows % GROUP
    return tokens, heads, rows < tl.load(item + spans.END_ROW)


@triton.jit(do_not_specialize=["blocks_stride"], do_not_specialize_on_alignment=["positions", "blocks"])
def attend(
    queries: tl.tensor,
    rotated: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    items: tl.tensor,
    totals: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    blocks_stride: tl.tensor,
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
    """The grid is (any number of programs, KV head). `scale` includes log2(e).

    `slots` is [2 * programs + shared slots, KV head, slot]. A program has one for its latest span, and one for the
    earlier spans of a tile that it finishes itself.
    """
    SLOT_SIZE: tl.constexpr = ROWS * (PADDED_DIM + 4)
    kv_head = tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    turns = tl.arange(0, PADDED_ROTARY)[None, :]
    # Whatever the compiler moves out of a loop takes registers, and latent attention has none to spare.
    for index in tl.range(tl.program_id(0), tl.load(totals), tl.num_programs(0), disable_licm=True):
        item = items + index * spans.FIELDS
        first_span, end_span = tl.load(item + spans.FIRST_SPAN), tl.load(item + spans.END_SPAN)
        earliest, longest = tl.load(item + spans.FIRST_KEY), tl.load(item + spans.END_KEY)
        table = blocks + tl.load(item + spans.TABLE).to(tl.int64) * blocks_stride
        for span in tl.range(first_span, end_span, disable_licm=True):
            tokens, heads, present = _heads_of(item, tl.arange(0, ROWS), KV_HEADS, GROUP)
            lengths = tl.load(positions + tokens, present, 0) + 1
            shortest = tl.min(tl.where(present, lengths, longest), 0)
            query = tl.load(queries + heads[:, None] * DIM + dims, present[:, None] & (dims < DIM), 0.0)
            if ROTARY:
                turned = tl.load(rotated + heads[:, None] * ROTARY + turns, present[:, None] & (turns < ROTARY), 0.0)
            most = tl.full((ROWS,), _NO_SCORE, tl.float32)
            total = tl.zeros((ROWS,), tl.float32)
            sums = tl.zeros((ROWS, PADDED_DIM), tl.float32)
            span_start = tl.maximum(span * SPAN, earliest // KEYS * KEYS)
            span_end = tl.minimum(span * SPAN + SPAN, longest)
            for first_key in tl.range(span_start, span_end, KEYS, disable_licm=ROTARY > 0):
                keys = first_key + tl.arange(0, KEYS)
                # In place of a key that is not in the cache, one that is gets read, and has no weight.
                held = tl.minimum(tl.maximum(keys, earliest) if WINDOW else keys, longest - 1).to(tl.uint32)
                block = tl.load(table + held // BLOCK).to(tl.uint32)
                part = block if ROTARY else (block * KV_HEADS + kv_head) * 2
                values = _load_entries(cache, part, held, query, False, DIM, ROTARY, BLOCK)
                scores = tl.dot(query, tl.trans(values), input_precision="ieee")
                if ROTARY:
                    tails = _load_entries(cache, part, held, turned, True, DIM, ROTARY, BLOCK)
                    scores = scores * scale + tl.dot(turned, tl.trans(tails), input_precision="ieee") * scale
                else:
                    values = _load_entries(cache, part, held, query, True, DIM, ROTARY, BLOCK)
                    scores *= scale
                # The branch also hides from Triton that the scores feed a second product. If it saw that, it would have
                # each group of four warps compute all the scores, and not half of them.
                if WINDOW or first_key + KEYS > shortest:
                    seen = keys[None, :] < lengths[:, None]
                    if WINDOW:
                        seen &= keys[None, :] >= lengths[:, None] - WINDOW
                    scores = tl.where(seen, scores, float("-inf"))
                highest = tl.maximum(most, tl.max(scores, 1))
                shrink, weights = tl.exp2(most - highest), tl.exp2(scores - highest[:, None])
                sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
                total = total * shrink + tl.sum(weights, 1)
                most = highest

            slot = tl.load(item + spans.SLOT)
            is_last = slot < 0 and span == end_span - 1
            spare = slots + (2 * tl.program_id(0) * KV_HEADS + kv_head) * SLOT_SIZE
            place = tl.where(slot < 0, 2 * tl.program_id(0) + 1, 2 * tl.num_programs(0) + slot)
            kept = slots + (place * KV_HEADS + kv_head) * SLOT_SIZE
            tokens, heads, present = _heads_of(item, tl.arange(0, ROWS), KV_HEADS, GROUP)
            if is_last and span == first_span:
                _store_result(out, heads, present, sinks, most, total, sums, KV_HEADS * GROUP, DIM)
            else:
                _store_rows(kept if span == first_span else spare, tl.arange(0, ROWS), present, most, total, sums)
                tl.debug_barrier()  # a row is written and read by different threads
                if span > first_span:
                    _fold_into(kept, spare, item, is_last, sinks, out, KV_HEADS, GROUP, DIM, PADDED_DIM, ROWS)


@triton.jit
def _fold_into(
    kept: tl.tensor,
    latest: tl.tensor,
    item: tl.tensor,
    is_last: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fold one slot into another, or into `out`. It takes a few rows at a time, to stay within the registers."""
    rows_left = tl.load(item + spans.END_ROW) - tl.load(item + spans.FIRST_ROW)
    for first in range(0, tl.minimum(rows_left, ROWS), 16):
        rows = first + tl.arange(0, 16)
        _tokens, heads, present = _heads_of(item, rows, KV_HEADS, GROUP)
        earlier = _load_rows(kept, rows, present, PADDED_DIM)
        most, total, sums = _fold(*earlier, *_load_rows(latest, rows, present, PADDED_DIM))
        tl.debug_barrier()
        if is_last:
            _store_result(out, heads, present, sinks, most, total, sums, KV_HEADS * GROUP, DIM)
        else:
            _store_rows(kept, rows, present, most, total, sums)


@triton.jit
def _load_entries(
    cache: tl.tensor,
    part: tl.tensor,
    keys: tl.tensor,
    like: tl.tensor,
    SECOND: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The keys or the latents, or if SECOND the values or the rotated keys, with the width and the dtype of `like`.

    `part` numbers the cache's blocks of latents, or its heads' blocks of keys and of values.
    """
    WIDTH: tl.constexpr = ROTARY if SECOND and ROTARY else DIM
    PADDED: tl.constexpr = like.shape[1]
    if cache.dtype.element_ty == tl.int8:
        parts = cache + part.to(tl.int64) * (part_bytes(DIM, BLOCK) + part_bytes(ROTARY, BLOCK))
        if SECOND:
            parts += part_bytes(DIM, BLOCK)
        loaded = load_part(parts, keys % BLOCK, WIDTH, PADDED, BLOCK).to(like.dtype)
    else:
        entries = cache + (part * BLOCK + keys % BLOCK).to(tl.int64)[:, None] * (DIM + ROTARY)
        if SECOND:
            entries += DIM if ROTARY else BLOCK * DIM
        columns = tl.arange(0, PADDED)[None, :]
        loaded = tl.load(entries + columns) if WIDTH == PADDED else tl.load(entries + columns, columns < WIDTH, 0.0)
    return loaded


@triton.jit
def fold_spans(
    slots: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    shared_tiles: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    FOLD_ROWS: tl.constexpr,
) -> None:
    """The grid is (any number of programs, KV head, run of a tile's rows). `slots` are the shared ones."""
    own = tl.program_id(2) * FOLD_ROWS + tl.arange(0, FOLD_ROWS)
    for index in range(tl.program_id(0), tl.load(totals + 1), tl.num_programs(0)):
        item = items + tl.load(shared_tiles + index) * spans.FIELDS
        _tokens, heads, present = _heads_of(item, own, KV_HEADS, GROUP)
        if tl.max(present.to(tl.int32), 0) > 0:
            slot = slots + (tl.load(item + spans.SLOT) * KV_HEADS + tl.program_id(1)) * ROWS * (PADDED_DIM + 4)
            most, total, sums = _load_rows(slot, own, present, PADDED_DIM)
            for _further in range(1, tl.load(item + spans.SLOTS)):
                slot += KV_HEADS * ROWS * (PADDED_DIM + 4)
                most, total, sums = _fold(most, total, sums, *_load_rows(slot, own, present, PADDED_DIM))
            _store_result(out, heads, present, sinks, most, total, sums, KV_HEADS * GROUP, DIM)
