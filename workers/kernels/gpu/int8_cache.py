"""Rounding to the int8 KV cache, and reading it. `kernels.int8_cache` defines the numbers.

A block has its parts one after another: each KV head's keys and values, or the latents and the rotated keys. A part is
the levels of its tokens, [token, padded width], and then their scales, [token, group].
"""

import triton
import triton.language as tl

from moesaic.workers.kernels.formats import INT8_CACHE_GROUP

_GROUP = tl.constexpr(INT8_CACHE_GROUP)
_LEAST_SCALE = tl.constexpr(2.0**-100)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def part_bytes(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (WIDTH + _GROUP - 1) // _GROUP * (_GROUP + 2) * BLOCK


@triton.jit
def _locate(parts: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The first level and the first scale of each token. Scales are handled as their bits."""
    GROUPS: tl.constexpr = (WIDTH + _GROUP - 1) // _GROUP
    scales = (parts + BLOCK * GROUPS * _GROUP).to(tl.pointer_type(tl.uint16)) + tokens * GROUPS
    return (parts + tokens * (GROUPS * _GROUP))[:, None], scales[:, None]


@triton.jit
def store_part(
    parts: tl.tensor, tokens: tl.tensor, values: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`values` has a row for each of the others' entries, padded with zeros. `tokens` are places in a block."""
    ROWS: tl.constexpr = values.shape[0]
    PADDED: tl.constexpr = values.shape[1]
    SIZE: tl.constexpr = min(PADDED, _GROUP)
    grouped = tl.reshape(values, (ROWS, PADDED // SIZE, SIZE))
    most = tl.max(grouped.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2)  # as bits, among which a NaN is the largest
    exact = tl.maximum(most.to(tl.float32, bitcast=True) / 127, _LEAST_SCALE, tl.PropagateNan.ALL)
    bits = exact.to(tl.uint32, bitcast=True)
    bits = tl.where(exact == exact, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    levels = grouped / (bits << 16).to(tl.float32, bitcast=True)[:, :, None] + _ROUNDER
    levels = tl.reshape(levels, (ROWS, PADDED)).to(tl.int32, bitcast=True).to(tl.int8)

    first_levels, first_scales = _locate(parts, tokens, WIDTH, BLOCK)
    columns, groups = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED // SIZE)[None, :]
    tl.store(first_levels + columns, levels, present[:, None] & (columns < WIDTH))
    tl.store(first_scales + groups, bits.to(tl.uint16), present[:, None] & (groups * _GROUP < WIDTH))


@triton.jit
def load_part(
    parts: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[tokens, PADDED] in float32, padded with zeros."""
    ROWS: tl.constexpr = tokens.shape[0]
    SIZE: tl.constexpr = min(PADDED, _GROUP)
    first_levels, first_scales = _locate(parts, tokens, WIDTH, BLOCK)
    columns, groups = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED // SIZE)[None, :]
    if WIDTH == PADDED:
        levels, bits = tl.load(first_levels + columns), tl.load(first_scales + groups)
    else:
        levels = tl.load(first_levels + columns, columns < WIDTH, 0)
        bits = tl.load(first_scales + groups, groups * _GROUP < WIDTH, 0)
    scales = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    scales = tl.reshape(tl.broadcast_to(scales[:, :, None], (ROWS, PADDED // SIZE, SIZE)), (ROWS, PADDED))
    return levels.to(tl.float32) * scales
