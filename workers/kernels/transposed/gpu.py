"""The transposed multiplication on a GPU. One kernel dequantizes all heads into a temporary matrix for `linear`."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.workers.kernels.gpu.launching import UNFUSED, divide_up
from moesaic.workers.kernels.gpu.levels import eight_bit_values, four_bit_values, load_scales, load_zeros
from moesaic.workers.kernels.gpu.tiles import Layout
from moesaic.workers.kernels.interface import Matrix
from moesaic.workers.kernels.transposed.reference import Transposed

_ROWS, _COLUMNS = 64, 32  # of one program. A quantized row's length is a multiple of the second.


@triton.jit
def widen_heads(
    levels: tl.tensor,
    sides: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    HEAD_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    own_rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    rows = head * HEAD_ROWS + tl.minimum(own_rows, HEAD_ROWS - 1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sides += rows * FORM.side_words
    scales = load_scales(sides, columns // FORM.group, FORM)
    if FORM.scales == "e4m3":
        scales *= tl.load(sides + FORM.scale_words).to(tl.float32, bitcast=True)
    zeros = load_zeros(sides, columns // FORM.group, FORM)
    octets = tl.load((levels + rows * FORM.level_words).to(tl.pointer_type(tl.uint8)) + columns * FORM.bits // 8)
    if FORM.bits == 8:
        values = eight_bit_values(octets, zeros, FORM)
    else:
        low, high = tl.split(four_bit_values(octets, zeros[:, :, None], tl.float16, FORM))
        values = tl.where(columns % 2 == 0, low, high)
    if order is not None:
        columns = tl.load(order + columns)
    weights = (values.to(tl.float32) * scales).to(out.dtype.element_ty)
    tl.store(out + (head * WIDTH + columns) * HEAD_ROWS + own_rows, weights, own_rows < HEAD_ROWS)


class Operations(Transposed):
    """Launches the kernel above."""

    def _widen(self, matrix: Matrix) -> Tensor:
        assert matrix.quantization
        heads, rows, width = matrix.heads, matrix.outputs, matrix.inputs
        form = Layout.of(matrix.quantization, width)
        sides = matrix.data[heads * rows * form.level_words :]
        out: Tensor = self._kernels.new_rows(heads * width, rows)
        widen_heads[heads, divide_up(rows, _ROWS), width // _COLUMNS](
            matrix.data, sides, matrix.order, out, rows, width, form, _ROWS, _COLUMNS, **UNFUSED
        )
        return out
