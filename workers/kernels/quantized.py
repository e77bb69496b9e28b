"""Putting a quantized matrix together, and taking it apart. `formats.Quantization` gives its layout."""

import torch
from torch import Tensor, float32, int32

from moesaic.workers.kernels.formats import FP8_LEAST_SCALE, FP8_MOST, Quantization

_ZERO_MASK = 0xFF
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack_levels(levels: Tensor, bits: int) -> Tensor:
    """Rows of unsigned levels as rows of words, lowest bits first, padded with zeros."""
    octets = torch.nn.functional.pad(levels.to(torch.uint8), (0, -levels.shape[1] % (32 // bits)))
    return (octets if bits == 8 else octets[:, ::2] | octets[:, 1::2] << 4).flatten().view(int32).view(len(octets), -1)


def unpack_levels(words: Tensor, bits: int) -> Tensor:
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def join(words: Tensor, scales: Tensor, zeros: Tensor | int | None) -> Tensor:
    """Beside a zero, a float32 scale keeps 16 significant bits, which is all of a bfloat16 or float16 one."""
    groups = scales.float().view(int32)
    if zeros is not None:
        groups = (groups + (_ZERO_MASK + 1) // 2) & ~_ZERO_MASK | zeros
    return torch.cat([words, groups, words.new_zeros(len(words), -(words.shape[1] + groups.shape[1]) % 4)], dim=1)


def dequantize(matrix: Tensor, quantization: Quantization, inputs: int) -> Tensor:
    """As float32."""
    words = quantization.level_words(inputs)
    groups = matrix[:, words : words + inputs // quantization.group, None]
    levels = torch.unflatten(unpack_levels(matrix[:, :words], quantization.bits), 1, (-1, quantization.group))
    if quantization.floats:
        values = _FP4[levels.int()] if quantization.bits == 4 else levels.view(torch.float8_e4m3fn).float()
        return (values * groups.view(float32)).flatten(1)
    return ((levels - (groups & _ZERO_MASK)) * (groups & ~_ZERO_MASK).view(float32)).flatten(1)


def to_fp8(rows: Tensor, quantization: Quantization) -> Tensor:
    """Rows as FP8 rows. Each group of each row has its own scale, so no token affects another."""
    groups = rows.float().view(len(rows), rows.shape[1] // quantization.group, quantization.group)
    scales = (groups.abs().amax(2, keepdim=True) * (1 / FP8_MOST)).clamp_(min=FP8_LEAST_SCALE)
    return join((groups / scales).to(torch.float8_e4m3fn).flatten(1).view(int32), scales[:, :, 0], None)
