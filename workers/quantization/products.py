"""Multiplying rows by weights that are used once. A kernel set does that several times as fast as torch's float32."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from moesaic.workers.kernels.formats import Activation
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.reference import NAME as REFERENCE
from moesaic.workers.models.checkpoint.read_tensors import read_tensor
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights

_MOMENT_ROWS = 2048  # that are transposed at once, so that they stay in the processor's cache


class Products:
    """Both factors are rounded to the kernel set's dtype, and results are float32."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def linear(self, rows: Tensor, matrix: Tensor, heads: int = 1) -> Tensor:
        kernels = self._kernels
        if kernels.name == REFERENCE or not len(rows):  # that set takes one row at a time
            pairs = zip(rows.float().chunk(heads, dim=1), matrix.float().chunk(heads), strict=True)
            return torch.cat([own_rows @ own_matrix.T for own_rows, own_matrix in pairs], dim=1)
        results = kernels.linear(rows.to(kernels.dtype), kernels.pack(matrix.to(kernels.dtype), heads=heads))
        kernels.rest()  # torch's threads need the cores next
        return results

    def moments(self, rows: Tensor) -> Tensor:
        """rows.T @ rows."""
        total = torch.zeros(rows.shape[1], rows.shape[1])
        for start in range(0, len(rows), _MOMENT_ROWS):
            columns = rows[start : start + _MOMENT_ROWS].to(self._kernels.dtype).T.contiguous()
            total += self.linear(columns, columns)
        return total

    def hidden(self, rows: Tensor, first: Tensor, expert: ExpertWeights) -> Tensor:
        """What an expert's down matrix gets, if `first` stands for its gate and up matrices."""
        sums = self.linear(rows, first)
        if expert.biases:
            sums += torch.cat([read_tensor(bias, torch.float32) for bias in expert.biases[:-1]])
        return _activate(sums, expert.activation)

    def outputs(self, shared_hidden: Tensor, shares: Tensor, down: Tensor, expert: ExpertWeights) -> Tensor:
        """An expert's outputs times the [T, 1] shares, by which the hidden rows have been multiplied already."""
        outputs = self.linear(shared_hidden, down)
        return outputs.addcmul_(shares, read_tensor(expert.biases[-1], torch.float32)) if expert.biases else outputs


def routed(ids: Tensor, shares: Tensor, expert: int) -> tuple[Tensor, Tensor]:
    """The tokens that go to an expert, and their [T, 1] shares."""
    tokens, ranks = torch.nonzero(ids == expert, as_tuple=True)
    return tokens, shares[tokens, ranks, None]


def _activate(sums: Tensor, activation: Activation) -> Tensor:
    if not activation.is_gated:
        return sums.relu_().square_()
    gate, up = sums.chunk(2, dim=1)
    if limit := activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.kind == "gpt_oss":
        return (gate * activation.alpha).sigmoid_().mul_(gate).mul_(up + 1)
    return (silu(gate) if activation.kind == "silu" else gelu(gate, approximate="tanh")).mul_(up)
