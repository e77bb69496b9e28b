"""The small operations in plain torch. Unless they are called rows, tensors are float32, with a line for each token."""

import torch
from torch import Tensor

from moesaic.workers.kernels.extensions import Extension
from moesaic.workers.kernels.reference import each_row, rms_norm


class Elementwise(Extension):
    """What a pass cannot leave to torch, since a recorded pass runs nothing but kernels."""

    def to_rows(self, values: Tensor) -> Tensor:
        return values.to(self._kernels.dtype)

    def gate_rows(self, rows: Tensor, gates: Tensor) -> Tensor:
        """The rows times the gates' sigmoid, as rows."""
        return (rows * each_row(gates, gates.shape[1], torch.sigmoid)).to(rows.dtype)

    def norm(self, values: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        """The values' RMS norm, plus any `addend`."""
        normed = rms_norm(values, weight, eps)
        return normed if addend is None else normed + addend

    def add_and_scale(self, values: Tensor, addend: Tensor, factor: Tensor) -> None:
        """values = (values + addend) * factor, which has one element."""
        values.add_(addend).mul_(factor)

    def scale_by_id(self, weights: Tensor, ids: Tensor, scales: Tensor) -> None:
        """weights *= scales[ids]."""
        weights.mul_(scales[ids])

    def soft_cap(self, values: Tensor, cap: float) -> None:
        """values = cap * tanh(values / cap)."""
        values.copy_(each_row(values / cap, values.shape[1], torch.tanh) * cap)
