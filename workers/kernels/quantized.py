"""Putting a quantized matrix together, and taking it apart. `formats.Quantization` gives its layout."""

import torch
from torch import Tensor, float32, int32

from moesaic.workers.kernels.formats import Quantization

_ZERO_MASK = 0xFF


def pack_levels(levels: Tensor, bits: int) -> Tensor:
    """Rows of unsigned levels as rows of words, lowest bits first, padded with zeros."""
    octets = torch.nn.functional.pad(levels.to(torch.uint8), (0, -levels.shape[1] % (32 // bits)))
    return (octets if bits == 8 else octets[:, ::2] | octets[:, 1::2] << 4).contiguous().view(int32)


def unpack_levels(words: Tensor, bits: int) -> Tensor:
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def join(words: Tensor, scales: Tensor, zeros: Tensor | int) -> Tensor:
    """A float32 scale keeps 16 significant bits, which is all of a bfloat16 or float16 one."""
    groups = (scales.float().view(int32) + (_ZERO_MASK + 1) // 2) & ~_ZERO_MASK | zeros
    return torch.cat([words, groups, words.new_zeros(len(words), -(words.shape[1] + groups.shape[1]) % 4)], dim=1)


def dequantize(matrix: Tensor, quantization: Quantization, inputs: int) -> Tensor:
    """As float32."""
    words = quantization.level_words(inputs)
    groups = matrix[:, words : words + inputs // quantization.group, None]
    levels = unpack_levels(matrix[:, :words], quantization.bits).view(len(matrix), -1, quantization.group)
    return ((levels - (groups & _ZERO_MASK)) * (groups & ~_ZERO_MASK).view(float32)).flatten(1)
