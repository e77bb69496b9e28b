"""Quantizing matrices. A weight is stored as an integer level, and means `(level - zero) * scale`.

Dimensions: E matrices, N outputs, K inputs, and G groups of inputs that share a scale and a zero.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moesaic.workers.kernels.formats import Quantization

_SHRINKS = (1.02, 0.99, 0.96, 0.93, 0.9, 0.86)  # a narrower range clips a group's extremes, and rounds more finely
# The share of its mean that is added to the moments' diagonal. With GPTQ's usual 0.01, errors pile up in directions
# that the calibration text happens not to use, and other text does.
_DAMPING = 0.3
_BLOCK_INPUTS = 32
_CACHED_ELEMENTS = 1 << 17  # scales are tried on so many weights at a time


class Rounded(NamedTuple):
    """A quantized matrix."""

    levels: Tensor  # [N, K], unsigned
    scales: Tensor  # [N, G]
    zeros: Tensor | None  # [N, G]; None if every zero is the middle level

    @classmethod
    def join(cls, slices: Sequence["Rounded"]) -> Self:
        return cls._make(None if own[0] is None else torch.cat(own) for own in zip(*slices, strict=True))

    def rows(self, start: int, stop: int) -> "Rounded":
        return Rounded._make(None if own is None else own[start:stop] for own in self)

    def values(self) -> Tensor:
        """The weights that the levels stand for, if it has zeros."""
        assert self.zeros is not None
        groups = self.levels.view(*self.scales.shape, -1).float()
        return groups.sub_(self.zeros.float()[..., None]).mul_(self.scales.float()[..., None]).flatten(1)


class Inputs(NamedTuple):
    """What calibrated rounding must know of a matrix's inputs."""

    importance: Tensor  # [K], the mean square of each
    order: Tensor  # [K], from the least important to the most
    feedback: Tensor  # [K, K] in that order. Row k says how much of each later input's error input k makes up for.

    @classmethod
    def of(cls, moments: Tensor) -> Self:
        """From the inputs' [K, K] second moments."""
        importance = moments.diagonal() + (_DAMPING * moments.diagonal().mean() + 1e-30)
        order = importance.argsort(stable=True)
        moments = moments.index_select(0, order).gather(1, order.expand(len(order), -1))
        moments.diagonal().copy_(importance[order])
        factor, failed = torch.linalg.cholesky_ex(moments.T)
        if failed:  # without feedback, each weight is simply rounded to its nearest level
            return cls(importance, order, moments.zero_())
        return cls(importance, order, factor.T / factor.diagonal()[:, None])


def round_to_nearest(weights: Tensor, quantization: Quantization, dtype: torch.dtype) -> Rounded:
    """Round each weight by itself, which is accurate enough for 8 bits. The scales have type `dtype`."""
    top = (1 << quantization.bits) - 1
    groups = weights.view(len(weights), -1, quantization.group)
    if quantization.zeros:
        scales, zeros = _span(groups.amin(2, keepdim=True), groups.amax(2, keepdim=True), 1.0, top, dtype)
    else:
        scales = _as_scales(groups.abs().amax(2, keepdim=True) / (top // 2), dtype)
        zeros = torch.tensor(top // 2 + 1.0)
    levels = (groups / scales).round_().add_(zeros).clamp_(0, top).flatten(1).byte()
    return Rounded(levels, scales[..., 0].to(dtype), zeros[..., 0].byte() if quantization.zeros else None)


def round_calibrated(
    weights: Sequence[Tensor], inputs: Sequence[Inputs], quantization: Quantization, dtype: torch.dtype
) -> list[Rounded]:
    """Round matrices of one shape so that their outputs change least. They go together, since each step is small.

    Columns are rounded one by one, starting with the one whose inputs are largest. Those still to come are adjusted to
    make up for each error. That is GPTQ (Frantar et al., 2022), in the form that needs only one Cholesky factor (LDLQ:
    Chee et al., 2023).
    """
    top = (1 << quantization.bits) - 1
    outputs, width = weights[0].shape
    errors = torch.empty(len(weights), width, outputs)  # at first the weights, with the inputs sorted by importance
    scales, zeros = torch.empty(2, len(weights), width // quantization.group, outputs)
    for index, (weight, own) in enumerate(zip(weights, inputs, strict=True)):
        columns = weight.T.contiguous()
        scales[index], zeros[index] = _fit_scales(columns, own.importance, quantization, dtype)
        torch.index_select(columns, 0, own.order, out=errors[index])

    levels = torch.empty_like(errors, dtype=torch.uint8)
    matrices = torch.arange(len(weights))[:, None]
    groups = torch.stack([own.order for own in inputs]) // quantization.group
    for end in range(width, 0, -_BLOCK_INPUTS):
        start = end - _BLOCK_INPUTS
        feedback = torch.stack([own.feedback[start:end, start:] for own in inputs])
        block = errors[:, start:end]
        targets = torch.baddbmm(block, feedback[:, :, _BLOCK_INPUTS:], errors[:, end:])
        steps = scales[matrices, groups[:, start:end]]
        least = -zeros[matrices, groups[:, start:end]]
        most = least + top
        for k in reversed(range(_BLOCK_INPUTS)):
            target = targets[:, k].add_((feedback[:, k, None, k + 1 : _BLOCK_INPUTS] @ block[:, k + 1 :])[:, 0])
            step = steps[:, k]
            block[:, k].addcmul_(target.div_(step).round_().clamp_(least[:, k], most[:, k]), step, value=-1)
        levels[:, start:end] = targets.sub_(least)
    return [
        Rounded(own_levels.index_select(0, own.order.argsort()).T.contiguous(), scale.T.to(dtype), zero.T.byte())
        for own, own_levels, scale, zero in zip(inputs, levels, scales, zeros, strict=True)
    ]


def _as_scales(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to the precision in which they will be stored, but never to 0."""
    stored = steps.to(torch.float16 if dtype is torch.float16 else torch.bfloat16)
    return stored.float().clamp_(min=2.0**-24 if dtype is torch.float16 else 2.0**-100)


def _span(low: Tensor, high: Tensor, shrink: float, top: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scales and zeros whose levels cover this share of each range, which is first widened to hold 0."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = _as_scales((high - low) * (shrink / top), dtype)
    return scales, (top / 2 - (high + low) / (2 * scales)).round_().clamp_(0, top)


def _fit_scales(columns: Tensor, importance: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    """The [2, G, N] scales and zeros of a [K, N] matrix. Each group takes the range with the least weighted error."""
    top = (1 << quantization.bits) - 1
    groups = columns.view(-1, quantization.group, columns.shape[1])
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    importance = importance.view(len(groups), 1, -1)
    at_once = max(_CACHED_ELEMENTS // groups[0].numel(), 1)
    best = torch.zeros(2, *low.shape)
    least_errors = torch.full_like(low, torch.inf)
    for shrink in _SHRINKS:
        scales, zeros = _span(low, high, shrink, top, dtype)
        errors = torch.empty_like(low)
        for start in range(0, len(groups), at_once):
            run = slice(start, start + at_once)
            steps = groups[run] / scales[run]
            misses = steps.round().clamp_(-zeros[run], top - zeros[run]).sub_(steps)
            torch.bmm(importance[run], misses.square_(), out=errors[run])
        errors *= scales.square()
        best = torch.stack([scales, zeros]).where(errors <= least_errors, best)
        least_errors = errors.minimum(least_errors)
    return best[:, :, 0]
