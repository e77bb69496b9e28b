"""The small operations on a GPU. Those without a sum or a transcendental function are exact in torch as they are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.workers.kernels.elementwise.reference import Elementwise
from moesaic.workers.kernels.gpu.launching import UNFUSED, divide_up, padded

_COLUMNS = 1024


@triton.jit
def _own_columns(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH


@triton.jit
def gate_rows(rows: tl.tensor, gates: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    offsets, inside = _own_columns(WIDTH, COLUMNS)
    gated = tl.load(rows + offsets, inside).to(tl.float32) / (1.0 + tl.exp(-tl.load(gates + offsets, inside, 0.0)))
    tl.store(out + offsets, gated.to(out.dtype.element_ty), inside)


@triton.jit
def norm_floats(
    values: tl.tensor,
    weight: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    offsets, inside = _own_columns(WIDTH, PADDED_WIDTH)
    row = tl.load(values + offsets, inside, 0.0)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * tl.load(weight + tl.arange(0, PADDED_WIDTH), inside, 0.0)
    if addend is not None:
        row += tl.load(addend + offsets, inside, 0.0)
    tl.store(out + offsets, row, inside)


@triton.jit
def scale_by_id(
    weights: tl.tensor, ids: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr
) -> None:
    offsets, inside = _own_columns(WIDTH, PADDED_WIDTH)
    own_scales = tl.load(scales + tl.load(ids + offsets, inside, 0))
    tl.store(weights + offsets, tl.load(weights + offsets, inside) * own_scales, inside)


@triton.jit
def soft_cap(values: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    offsets, inside = _own_columns(WIDTH, COLUMNS)
    grown = tl.exp(tl.load(values + offsets, inside, 0.0) * (2.0 / cap))
    tl.store(values + offsets, (1.0 - 2.0 / (grown + 1.0)) * cap, inside)


class Operations(Elementwise):
    """Launches the kernels above."""

    def gate_rows(self, rows: Tensor, gates: Tensor) -> Tensor:
        out = torch.empty_like(rows)
        tokens, width = rows.shape
        gate_rows[tokens, divide_up(width, _COLUMNS)](rows, gates, out, width, _COLUMNS, **UNFUSED)
        return out

    def norm(self, values: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        out = torch.empty_like(values)
        tokens, width = values.shape
        norm_floats[tokens, 1](values, weight, addend, out, eps, width, padded(width), **UNFUSED)
        return out

    def scale_by_id(self, weights: Tensor, ids: Tensor, scales: Tensor) -> None:
        tokens, width = weights.shape
        scale_by_id[tokens, 1](weights, ids, scales, width, padded(width), num_warps=1, **UNFUSED)

    def soft_cap(self, values: Tensor, cap: float) -> None:
        tokens, width = values.shape
        soft_cap[tokens, divide_up(width, _COLUMNS)](values, cap, width, _COLUMNS, **UNFUSED)
