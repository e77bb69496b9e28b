"""Launching attention. No size here depends on how long a sequence is or may become."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, float32, int32

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels.formats import Heads
from moesaic.workers.kernels.gpu import attention, spans
from moesaic.workers.kernels.gpu.launching import UNFUSED, divide_up, padded
from moesaic.workers.kernels.gpu.tiles import SPAN_TOKENS, Attention, Tile, TileTable
from moesaic.workers.kernels.interface import Paging

_PROGRAMS_PER_PROCESSOR = 4
_SHARED_SLOTS_BYTES = 128 << 20
_FOLD_ROWS = 4
_FOLD_PROGRAMS = 32


class _Work(NamedTuple):
    """A step's items of work, as `spans` describes them, and the sizes that they were listed for."""

    items: Tensor
    shared_tiles: Tensor
    totals: Tensor
    programs: int  # for each KV head
    shared_slots: int


def cache_layout(heads: Heads) -> dict[str, int]:
    return {
        "KV_HEADS": heads.kv_heads,
        "GROUP": heads.query_heads // heads.kv_heads,
        "DIM": heads.dim,
        "PADDED_DIM": padded(heads.dim, least=16),  # the least that a dot takes
    }


def attend(
    tiles: TileTable,
    queries: Tensor,
    rotated: Tensor | None,
    heads: Heads,
    scale: float,
    paging: Paging,
    cache: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    """With `rotated` queries, it is latent attention."""
    layout = cache_layout(heads)
    rotary = 0 if rotated is None else rotated.shape[2]
    padded_rotary = padded(rotary, least=16)
    tile = tiles.tile(Attention(layout["PADDED_DIM"], padded_rotary if rotary else 0, queries.element_size()))
    slot_elements = heads.kv_heads * tile.rows * (layout["PADDED_DIM"] + 4)
    if heads not in paging.derived:
        paging.derived[heads] = _list_work(paging, heads, tile, slot_elements, tiles.gpu.processors)
    work: _Work = paging.derived[heads]

    out = torch.empty_like(queries)
    slots = queries.new_empty((2 * work.programs + work.shared_slots, slot_elements), dtype=float32)
    attention.attend[work.programs, heads.kv_heads](
        *(queries, rotated, sinks, cache, paging.positions, paging.tables, work.items, work.totals, slots, out),
        paging.tables.stride(0),
        scale * math.log2(math.e),
        BLOCK=BLOCK_TOKENS,
        SPAN=SPAN_TOKENS,
        ROWS=tile.rows,
        KEYS=tile.columns,
        WINDOW=heads.window,
        ROTARY=rotary,
        PADDED_ROTARY=padded_rotary,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **layout,
        **UNFUSED,
    )
    if work.shared_slots:
        attention.fold_spans[min(len(work.shared_tiles), _FOLD_PROGRAMS), heads.kv_heads, tile.rows // _FOLD_ROWS](
            *(slots[2 * work.programs :], sinks, work.items, work.shared_tiles, work.totals, out),
            ROWS=tile.rows,
            FOLD_ROWS=_FOLD_ROWS,
            **layout,
            **UNFUSED,
        )
    return out


def _list_work(paging: Paging, heads: Heads, tile: Tile, slot_elements: int, processors: int) -> _Work:
    group = heads.query_heads // heads.kv_heads
    sequences = len(paging.sequence_ids)
    tiles = len(paging.positions) * group // tile.rows + sequences
    programs = divide_up(_PROGRAMS_PER_PROCESSOR * processors, heads.kv_heads)
    shared_slots = min(_SHARED_SLOTS_BYTES // (slot_elements * float32.itemsize), 4 * programs)
    if 0 < heads.window <= SPAN_TOKENS:  # a tile has too few spans to be worth sharing
        shared_slots = 0

    def new(*shape: int) -> Tensor:
        return paging.starts.new_empty(shape, dtype=int32)

    work = _Work(new(tiles + shared_slots, spans.FIELDS.value), new(tiles), new(2), programs, shared_slots)
    lengths = new(tiles)
    spans.measure_tiles[(tiles,)](
        *(paging.starts, paging.positions, paging.sequence_ids, work.items, lengths, sequences),
        *(group, tile.rows, SPAN_TOKENS, heads.window),
        **UNFUSED,
    )
    spans.share_spans[(tiles,)](work.items, lengths, work.shared_tiles, work.totals, programs, shared_slots, **UNFUSED)
    return work
