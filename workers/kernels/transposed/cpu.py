"""The transposed multiplication in C++. A thread dequantizes one head at a time, which stays in its cache."""

from torch import Tensor, int32

from moesaic.workers.kernels import _native
from moesaic.workers.kernels.addresses import address_of
from moesaic.workers.kernels.cpu import CpuKernels
from moesaic.workers.kernels.formats import row_numbers
from moesaic.workers.kernels.interface import Matrix
from moesaic.workers.kernels.transposed.reference import Transposed


class Operations(Transposed):
    """Checks the tensors, and passes their addresses on."""

    _kernels: CpuKernels

    def linear(self, rows: Tensor, matrix: Matrix) -> Tensor:
        tokens = len(rows)
        out = self._kernels.new_rows(tokens, matrix.heads * matrix.inputs)
        _native.transposed.linear(
            self._kernels.native,
            address_of(rows, out.dtype, tokens, matrix.heads * matrix.outputs),
            tokens,
            address_of(matrix.data, int32),
            matrix.heads,
            matrix.outputs,
            row_numbers(matrix.inputs, matrix.quantization),
            0 if matrix.order is None else address_of(matrix.order, int32, matrix.inputs),
            out.data_ptr(),
        )
        return out
