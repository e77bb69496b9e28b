"""The small operations in C++."""

from torch import Tensor, float32, int32

from moesaic.workers.kernels import _native
from moesaic.workers.kernels.addresses import address_of
from moesaic.workers.kernels.cpu import CpuKernels
from moesaic.workers.kernels.elementwise.reference import Elementwise


class Operations(Elementwise):
    """Each method checks its tensors, and passes their addresses on."""

    _kernels: CpuKernels

    def to_rows(self, values: Tensor) -> Tensor:
        out = self._kernels.new_rows(*values.shape)
        _native.elementwise.to_rows(self._kernels.native, address_of(values, float32), *values.shape, out.data_ptr())
        return out

    def gate_rows(self, rows: Tensor, gates: Tensor) -> Tensor:
        out = self._kernels.new_rows(*rows.shape)
        inputs = address_of(rows, out.dtype), address_of(gates, float32, *rows.shape)
        _native.elementwise.gate_rows(self._kernels.native, *inputs, *rows.shape, out.data_ptr())
        return out

    def norm(self, values: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        out = self._kernels.empty(*values.shape, dtype=float32)
        _native.elementwise.norm(
            self._kernels.native,
            address_of(values, float32),
            address_of(weight, float32, values.shape[1]),
            eps,
            0 if addend is None else address_of(addend, float32, *values.shape),
            *values.shape,
            out.data_ptr(),
        )
        return out

    def add_and_scale(self, values: Tensor, addend: Tensor, factor: Tensor) -> None:
        inputs = address_of(values, float32), address_of(addend, float32, *values.shape), address_of(factor, float32, 1)
        _native.elementwise.add_and_scale(self._kernels.native, *inputs, *values.shape)

    def scale_by_id(self, weights: Tensor, ids: Tensor, scales: Tensor) -> None:
        inputs = address_of(weights, float32), address_of(ids, int32, *weights.shape), address_of(scales, float32)
        _native.elementwise.scale_by_id(self._kernels.native, *inputs, weights.numel())

    def soft_cap(self, values: Tensor, cap: float) -> None:
        _native.elementwise.soft_cap(self._kernels.native, address_of(values, float32), *values.shape, cap)
