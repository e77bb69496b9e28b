"""Listing attention's work on the device, so that no launch depends on how long the sequences are.

A tile is up to ROWS (token, query head) pairs of one sequence. A span is the keys from one multiple of SPAN to the
next. An item of work is a tile and some of its spans. Item t is the first spans of tile t, or all of them. If a tile
has more than its fair share, each further span is an item of its own, and the tile's items leave their results in
neighbouring slots, to be folded afterwards.
"""

import triton
import triton.language as tl

# The fields of an item.
START = tl.constexpr(0)  # its sequence's first token
FIRST_ROW = tl.constexpr(1)  # within the sequence
END_ROW = tl.constexpr(2)  # of the sequence
TABLE = tl.constexpr(3)  # the sequence's id
FIRST_KEY = tl.constexpr(4)  # that any of the tile's rows sees
END_KEY = tl.constexpr(5)
FIRST_SPAN = tl.constexpr(6)
END_SPAN = tl.constexpr(7)
SLOT = tl.constexpr(8)  # or -1 if it is its tile's only item
SLOTS = tl.constexpr(9)  # of the tile
FIELDS = tl.constexpr(16)

_CHUNK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["starts", "positions", "sequence_ids"])
def measure_tiles(
    starts: tl.tensor,
    positions: tl.tensor,
    sequence_ids: tl.tensor,
    items: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Program t describes tile t as one item, and writes its number of spans to `lengths`.

    Sequence s owns the tiles from starts[s] * GROUP // ROWS + s on, which leaves each enough. Spare tiles have no span.
    """
    tile = tl.program_id(0)
    sequence = -1
    for first in range(0, sequences, _CHUNK):
        others = first + tl.arange(0, _CHUNK)
        first_tiles = tl.load(starts + others, others < sequences, 0) * GROUP // ROWS + others
        sequence += tl.sum(((others < sequences) & (first_tiles <= tile)).to(tl.int32), 0)
    start = tl.load(starts + sequence)
    first_row = (tile - start * GROUP // ROWS - sequence) * ROWS
    end_row = (tl.load(starts + sequence + 1) - start) * GROUP
    rows = first_row + tl.arange(0, ROWS)
    seen = tl.load(positions + start + rows // GROUP, rows < end_row, -1) + 1
    end_key = tl.max(seen, 0)
    first_key = tl.maximum(tl.min(tl.where(rows < end_row, seen, end_key), 0) - WINDOW, 0) if WINDOW else end_key * 0

    item = items + tile * FIELDS
    tl.store(item + START, start)
    tl.store(item + FIRST_ROW, first_row)
    tl.store(item + END_ROW, end_row)
    tl.store(item + TABLE, tl.load(sequence_ids + sequence))
    tl.store(item + FIRST_KEY, first_key)
    tl.store(item + END_KEY, end_key)
    tl.store(item + FIRST_SPAN, first_key // SPAN)
    tl.store(item + END_SPAN, tl.cdiv(end_key, SPAN))
    tl.store(item + SLOT, -1)
    tl.store(lengths + tile, tl.cdiv(end_key, SPAN) - first_key // SPAN)


@triton.jit
def _beyond(lengths: tl.tensor, tiles: tl.tensor, share: tl.tensor) -> tl.tuple:
    """Among the first `tiles`: the spans beyond each one's `share`, and the tiles that have any."""
    spans = 0
    shared = 0
    for first in range(0, tiles, _CHUNK):
        own = first + tl.arange(0, _CHUNK)
        extra = tl.maximum(tl.load(lengths + own, own < tiles, 0) - share, 0)
        spans += tl.sum(extra, 0)
        shared += tl.sum((extra > 0).to(tl.int32), 0)
    return spans, shared


@triton.jit(do_not_specialize=["programs", "most_slots"])
def share_spans(
    items: tl.tensor,
    lengths: tl.tensor,
    shared_tiles: tl.tensor,
    totals: tl.tensor,
    programs: tl.tensor,
    most_slots: tl.tensor,
) -> None:
    """Program t cuts tile t's item if it has more than a share of the spans, and then lists it in `shared_tiles`.

    The share is what would keep `programs` equally busy, doubled until the slots suffice. `totals` gets the numbers of
    items and of shared tiles.
    """
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    spans, shared = _beyond(lengths, tiles, 0)
    share = tl.maximum(tl.cdiv(spans, programs), 1)
    spans, shared = _beyond(lengths, tiles, share)
    while spans + shared > most_slots:
        share *= 2
        spans, shared = _beyond(lengths, tiles, share)
    if tile == 0:
        tl.store(totals, tiles + spans)
        tl.store(totals + 1, shared)

    extra = tl.load(lengths + tile) - share
    if extra > 0:
        spans, shared = _beyond(lengths, tile, share)
        item, fields = items + tile * FIELDS, tl.arange(0, FIELDS)[None, :]
        values, end_span = tl.load(item + fields), tl.load(item + FIRST_SPAN) + share
        for first in range(0, extra, 64):
            ranks = first + tl.arange(0, 64)[:, None]
            own = tl.where(fields == FIRST_SPAN, end_span + ranks, values)
            own = tl.where(fields == END_SPAN, end_span + ranks + 1, own)
            own = tl.where(fields == SLOT, spans + shared + ranks + 1, own)
            tl.store(items + (tiles + spans + ranks) * FIELDS + fields, own, ranks < extra)
        tl.store(item + END_SPAN, end_span)
        tl.store(item + SLOT, spans + shared)
        tl.store(item + SLOTS, extra + 1)
        tl.store(shared_tiles + shared, tile)
