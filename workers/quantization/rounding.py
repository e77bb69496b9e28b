"""Quantizing a stack of matrices. A weight is stored as an integer level, and means `(level - zero) * scale`.

Dimensions: E matrices, N outputs, K inputs, and G groups of inputs that share a scale and a zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.workers.kernels.formats import Quantization

_SHRINKS = (1.0, 0.94, 0.88, 0.82)  # a narrower range clips a group's extremes, and rounds the rest more finely
_DAMPING = 0.01  # the share of its mean that is added to the diagonal, so that the moments can be factored
_BLOCK_INPUTS = 32


class Rounded(NamedTuple):
    """A stack of quantized matrices."""

    levels: Tensor  # [E, N, K], unsigned
    scales: Tensor  # [E, N, G]
    zeros: Tensor | None  # [E, N, G]; None if every zero is the middle level
    values: Tensor  # [E, N, K], the weights that the levels stand for


def round_symmetrically(weights: Tensor, quantization: Quantization, dtype: torch.dtype) -> Rounded:
    """Round each weight to the nearest level, which is accurate enough for 8 bits. The scales have type `dtype`."""
    middle = 1 << (quantization.bits - 1)
    groups = weights.view(*weights.shape[:2], -1, quantization.group)
    scales = _as_scales(groups.abs().amax(3, keepdim=True) / (middle - 1), dtype)
    steps = (groups / scales).round_().clamp_(-middle, middle - 1)
    return Rounded((steps + middle).flatten(2).byte(), scales[..., 0].to(dtype), None, (steps * scales).flatten(2))


def round_calibrated(weights: Tensor, moments: Tensor, quantization: Quantization, dtype: torch.dtype) -> Rounded:
    """Round so that the matrices' outputs change least, for inputs with these [E, K, K] second moments.

    Columns are rounded one by one, starting with the one whose inputs are largest. Those still to come are adjusted to
    make up for each error. That is GPTQ (Frantar et al., 2022), in the form that needs only one Cholesky factor (LDLQ:
    Chee et al., 2023).
    """
    top = (1 << quantization.bits) - 1
    count, outputs, inputs = weights.shape
    importance = moments.diagonal(dim1=1, dim2=2)
    fitted = [_fit_scales(*pair, quantization, dtype) for pair in zip(weights, importance, strict=True)]
    scales, zeros = (torch.stack(part) for part in zip(*fitted, strict=True))

    order = importance.argsort(stable=True)
    matrices = torch.arange(count)[:, None]
    feedback = torch.stack([_feedback(own[ranks][:, ranks]) for own, ranks in zip(moments, order, strict=True)])
    # From here on tensors are [K, E, N], with the inputs sorted by importance.
    errors = weights.mT[matrices.T, order.T]
    levels = torch.empty_like(errors, dtype=torch.uint8)
    groups = order.T // quantization.group
    group_scales = scales.mT.contiguous()
    group_zeros = zeros.mT.contiguous()
    for end in range(inputs, 0, -_BLOCK_INPUTS):
        start = end - _BLOCK_INPUTS
        block = slice(start, end)
        targets = errors[block] + (feedback[:, block, end:] @ errors[end:].transpose(0, 1)).transpose(0, 1)
        steps = group_scales[matrices.T, groups[block]]
        offsets = group_zeros[matrices.T, groups[block]]
        for k in reversed(range(start, end)):
            target = targets[k - start]
            step = steps[k - start]
            offset = offsets[k - start]
            target += (feedback[:, k, None, k + 1 : end] @ errors[k + 1 : end].transpose(0, 1))[:, 0]
            level = target.div_(step).round_().add_(offset).clamp_(0, top)
            levels[k] = level
            errors[k].addcmul_(level.sub_(offset), step, value=-1)
    levels = levels[order.argsort(), matrices].mT.contiguous()
    values = (levels.view(count, outputs, -1, quantization.group) - zeros[..., None]).mul_(scales[..., None])
    return Rounded(levels, scales.to(dtype), zeros.byte(), values.flatten(2))


def _as_scales(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to the precision in which they will be stored, but never to 0."""
    stored = steps.to(torch.float16 if dtype is torch.float16 else torch.bfloat16)
    return stored.float().clamp_(min=2.0**-24 if dtype is torch.float16 else 2.0**-100)


def _fit_scales(
    weight: Tensor, importance: Tensor, quantization: Quantization, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Choose one matrix's scales and zeros. Each group takes the range in `_SHRINKS` with the least weighted error."""
    top = (1 << quantization.bits) - 1
    groups = weight.view(len(weight), -1, quantization.group)
    low = groups.amin(2, keepdim=True).clamp_(max=0)
    high = groups.amax(2, keepdim=True).clamp_(min=0)
    importance = importance.reshape(groups.shape[1:])
    candidates = []
    for shrink in _SHRINKS:
        scale = _as_scales((high - low) * (shrink / top), dtype)
        zero = (top / 2 - (high + low) / (2 * scale)).round_().clamp_(0, top)
        error = (groups / scale).round_().clamp_(-zero, top - zero).mul_(scale).sub_(groups).square_().mul_(importance)
        candidates.append(torch.stack([error.sum(2), scale[..., 0], zero[..., 0]]))
    stacked = torch.stack(candidates)
    _, scale, zero = stacked.gather(0, stacked[:, :1].min(0, keepdim=True).indices.expand(1, *stacked.shape[1:]))[0]
    return scale, zero


def _feedback(moments: Tensor) -> Tensor:
    """Return a matrix whose row k says how much of each later input's error input k should make up for."""
    moments.diagonal().add_(_DAMPING * moments.diagonal().mean() + 1e-30)
    factor, failed = torch.linalg.cholesky_ex(moments, upper=True)
    if failed:  # without feedback, each weight is simply rounded to its nearest level
        return torch.zeros_like(moments)
    feedback: Tensor = factor / factor.diagonal()[:, None]
    return feedback
