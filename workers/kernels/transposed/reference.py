"""Multiplying by the transposes of a quantized matrix's heads, in plain torch.

A scale covers a group of elements within a row, so the transpose has no quantized form. The matrix stays packed as it
is stored, and is dequantized each time it is used.
"""

import torch
from torch import Tensor

from moesaic.workers.kernels.extensions import Extension
from moesaic.workers.kernels.interface import Matrix, Quantized
from moesaic.workers.kernels.quantized import compact, dequantize, expand

_SPARE_WORDS = 16  # the C++ reads whole vectors of scales


class Transposed(Extension):
    """The results have the bits of `Kernels.linear` on the dequantized transposes."""

    def pack(self, weight: Tensor, heads: int, quantized: Quantized, order: Tensor | None) -> Matrix:
        """The matrix's rows are those of each head in turn, and must not share their scales."""
        inputs, form = quantized
        data = torch.cat([compact(weight, form, inputs), weight.new_zeros(_SPARE_WORDS)])
        device = self._kernels.device
        order = None if order is None else order.to(device)
        return Matrix(data.to(device), len(weight) // heads, inputs, None, heads, form, order=order)

    def linear(self, rows: Tensor, matrix: Matrix) -> Tensor:
        """From rows of `matrix.outputs` elements for each head to rows of `matrix.inputs` for each."""
        out: Tensor = self._kernels.linear(rows, self._kernels.pack(self._widen(matrix), None, matrix.heads), True)
        return out

    def _widen(self, matrix: Matrix) -> Tensor:
        """The heads' transposes, one below the other."""
        form = matrix.quantization
        assert form
        values = dequantize(
            expand(matrix.data, form, matrix.heads * matrix.outputs, matrix.inputs), form, matrix.inputs
        )
        if matrix.order is not None:
            values = values[:, matrix.order.argsort()]
        return values.view(matrix.heads, matrix.outputs, -1).mT.flatten(0, 1).to(self._kernels.dtype).contiguous()
