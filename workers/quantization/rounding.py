"""Choosing the scales and levels of a stack of matrices. Dimensions: E matrices, N outputs, K inputs, G groups."""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.workers.kernels.formats import Quantization

_SHRINKS = (1.0, 0.94, 0.88, 0.82)  # a narrower range clips a group's extremes, and rounds the rest more finely
_DAMPING = 0.01
_BLOCK_INPUTS = 32


class Rounded(NamedTuple):
    levels: Tensor  # [E, N, K], unsigned
    scales: Tensor  # [E, N, G]
    zeros: Tensor | None  # [E, N, G]; None for the middle level
    values: Tensor  # [E, N, K], what all that stands for


def round_symmetrically(weights: Tensor, quantization: Quantization, dtype: torch.dtype) -> Rounded:
    """To the nearest level, which is enough for 8 bits. Scales are of `dtype`."""
    middle, groups = 1 << quantization.bits - 1, weights.view(*weights.shape[:2], -1, quantization.group)
    scales = _as_scales(groups.abs().amax(3, keepdim=True) / (middle - 1), dtype)
    steps = (groups / scales).round_().clamp_(-middle, middle - 1)
    return Rounded((steps + middle).flatten(2).byte(), scales[..., 0].to(dtype), None, (steps * scales).flatten(2))


def round_calibrated(weights: Tensor, moments: Tensor, quantization: Quantization, dtype: torch.dtype) -> Rounded:
    """Minimizes the error of the products, for inputs with these [E, K, K] second moments.

    Inputs are rounded in turn, the largest first, and those still to come make up for each error. That is GPTQ
    (Frantar et al., 2022), in the form that needs one Cholesky factor (LDLQ: Chee et al., 2023).
    """
    top, (count, outputs, inputs) = (1 << quantization.bits) - 1, weights.shape
    importance = moments.diagonal(dim1=1, dim2=2)
    fitted = [_fit(*pair, quantization, dtype) for pair in zip(weights, importance, strict=True)]
    scales, zeros = (torch.stack(part) for part in zip(*fitted, strict=True))

    order, each = importance.argsort(stable=True), torch.arange(count)[:, None]
    feedback = torch.stack([_feedback(own[ranks][:, ranks]) for own, ranks in zip(moments, order, strict=True)])
    # From here on tensors are [K, E, N], in that order of inputs.
    errors = weights.mT[each.T, order.T]
    levels = torch.empty_like(errors, dtype=torch.uint8)
    groups, group_scales, group_zeros = order.T // quantization.group, scales.mT.contiguous(), zeros.mT.contiguous()
    for end in range(inputs, 0, -_BLOCK_INPUTS):
        block = slice(start := end - _BLOCK_INPUTS, end)
        targets = errors[block] + (feedback[:, block, end:] @ errors[end:].transpose(0, 1)).transpose(0, 1)
        steps, offsets = group_scales[each.T, groups[block]], group_zeros[each.T, groups[block]]
        for k in reversed(range(start, end)):
            target, step, offset = targets[k - start], steps[k - start], offsets[k - start]
            target += (feedback[:, k, None, k + 1 : end] @ errors[k + 1 : end].transpose(0, 1))[:, 0]
            levels[k] = level = target.div_(step).round_().add_(offset).clamp_(0, top)
            errors[k].addcmul_(level.sub_(offset), step, value=-1)
    levels = levels[order.argsort(), each].mT.contiguous()
    values = (levels.view(count, outputs, -1, quantization.group) - zeros[..., None]).mul_(scales[..., None])
    return Rounded(levels, scales.to(dtype), zeros.byte(), values.flatten(2))


def _as_scales(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded as they will be stored and read, and never 0."""
    stored = steps.to(torch.float16 if dtype is torch.float16 else torch.bfloat16)
    return stored.float().clamp_(min=2.0**-24 if dtype is torch.float16 else 2.0**-100)


def _fit(weight: Tensor, importance: Tensor, quantization: Quantization, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One matrix's scales and zeros."""
    top, groups = (1 << quantization.bits) - 1, weight.view(len(weight), -1, quantization.group)
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    importance, candidates = importance.reshape(groups.shape[1:]), []
    for shrink in _SHRINKS:
        scale = _as_scales((high - low) * (shrink / top), dtype)
        zero = (top / 2 - (high + low) / (2 * scale)).round_().clamp_(0, top)
        error = (groups / scale).round_().clamp_(-zero, top - zero).mul_(scale).sub_(groups).square_().mul_(importance)
        candidates.append(torch.stack([error.sum(2), scale[..., 0], zero[..., 0]]))
    stacked = torch.stack(candidates)
    _, scale, zero = stacked.gather(0, stacked[:, :1].min(0, keepdim=True).indices.expand(1, *stacked.shape[1:]))[0]
    return scale, zero


def _feedback(moments: Tensor) -> Tensor:
    """Row k says how much of each later input's error input k should make up for."""
    moments.diagonal().add_(_DAMPING * moments.diagonal().mean() + 1e-30)
    factor, failed = torch.linalg.cholesky_ex(moments, upper=True)
    if failed:  # rounding to the nearest level is always possible
        return torch.zeros_like(moments)
    feedback: Tensor = factor / factor.diagonal()[:, None]
    return feedback
