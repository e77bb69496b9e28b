"""Launching the recurrent operations' Triton kernels."""

import torch
from torch import Tensor

from moesaic.workers.kernels.gpu.launching import ALL_REGISTERS, UNFUSED, divide_up, padded
from moesaic.workers.kernels.interface import Paging
from moesaic.workers.kernels.recurrent import triton_kernels
from moesaic.workers.kernels.recurrent.reference import UNIT_EPS, Recurrent
from moesaic.workers.kernels.recurrent.shapes import Gating, Recurrence

_TOKENS, _CHANNELS = 8, 64  # that one warp convolves at a time
# Of a head's state, in the registers of one warp. Few enough that a single prompt keeps every multiprocessor busy.
_STATE_ELEMENTS = 1024


class Operations(Recurrent):
    """A program keeps a piece of one sequence's state in registers, and walks through that sequence's tokens."""

    def convolve(self, inputs: Tensor, weights: Tensor, paging: Paging, states: Tensor) -> Tensor:
        assert paging.states
        out = torch.empty_like(inputs)
        channels = inputs.shape[1]
        triton_kernels.convolve[len(paging.starts) - 1, divide_up(channels, _CHANNELS)](
            *(inputs, weights, paging.starts, *paging.states, states, out, channels, _TOKENS, _CHANNELS),
            num_warps=1,
            **UNFUSED,
        )
        return out

    def recur(
        self, channels: Tensor, rates: Tensor, shape: Recurrence, constants: Tensor, paging: Paging, states: Tensor
    ) -> Tensor:
        assert paging.states
        tokens = len(channels)
        out = channels.new_empty(tokens, shape.values)
        factors = channels.new_empty(tokens, shape.heads, 2)
        padded_keys = padded(shape.key_dim)
        # `convolve` leaves the rows of padding unwritten. This may overflow on them, but `recur` never reads them.
        triton_kernels.prepare_recurrence[tokens, shape.groups](
            *(channels, rates, constants, factors, UNIT_EPS, *shape, padded_keys, padded(shape.heads // shape.groups)),
            num_warps=1,
            **UNFUSED,
        )
        rows = min(padded(shape.value_dim), padded(_STATE_ELEMENTS // padded_keys))
        triton_kernels.recur[len(paging.starts) - 1, shape.heads, divide_up(shape.value_dim, rows)](
            *(channels, factors, constants, paging.starts, *paging.states, states, out, *shape, padded_keys, rows),
            num_warps=1,
            **UNFUSED,
            **ALL_REGISTERS,
        )
        return out

    def norm_gated(
        self, values: Tensor, gates: Tensor, weight: Tensor, eps: float, gating: Gating, paging: Paging
    ) -> Tensor:
        assert paging.states
        out = torch.empty_like(values, dtype=self._kernels.dtype)
        runs, length = weight.shape
        triton_kernels.norm_gated[len(values), runs](
            *(values, gates, weight, paging.states.padding, out, eps, runs, length, padded(length)),
            GATES_FIRST=gating is Gating.SILU_BEFORE_NORM,
            IS_SIGMOID=gating is Gating.SIGMOID_AFTER_NORM,
            num_warps=1 if length <= 256 else 4,
            **UNFUSED,
        )
        return out
