"""Putting a quantized matrix together, and taking it apart. `formats.Quantization` gives its layout."""

from typing import NamedTuple

import torch
from torch import Tensor, float32, int32, uint8
from torch.nn.functional import pad

from moesaic.workers.kernels.formats import FP8_LEAST_SCALE, FP8_MOST, Quantization, ScaleType

SCALE_DTYPES: dict[ScaleType, torch.dtype] = {
    "float32": float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "e8m0": uint8,  # exponents, plus 127
    "e4m3": torch.float8_e4m3fn,
}
_DROPPED_BITS = 0xFF  # of an integer matrix's float32 scale, so that its product with any level is exact
_INT8_MOST = torch.tensor(127.0)
_INT8_LEAST_SIZE = 2.0**-100  # in place of the largest element of a group of zeros
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Pieces(NamedTuple):
    """A quantized matrix before it is joined."""

    words: Tensor  # of its levels
    scales: Tensor  # [outputs, groups], of a type in SCALE_DTYPES
    zeros: Tensor | None = None  # [outputs, groups], unsigned
    factor: Tensor | None = None  # one float32, or one for each row


def pack_levels(levels: Tensor, bits: int) -> Tensor:
    """Rows of unsigned levels as rows of words, lowest bits first, padded with zeros."""
    octets = pad(levels.to(uint8), (0, -levels.shape[1] % (32 // bits)))
    return (octets if bits == 8 else octets[:, ::2] | octets[:, 1::2] << 4).flatten().view(int32).view(len(octets), -1)


def unpack_levels(words: Tensor, bits: int) -> Tensor:
    octets = _rows_as(words, uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def scale_values(scales: Tensor) -> Tensor:
    """The scales as float32. Those of type uint8 are exponents (e8m0)."""
    return (scales.int() << 23).view(float32) if scales.dtype is uint8 else scales.float()


def join(quantization: Quantization, pieces: Pieces) -> Tensor:
    """The pieces as one int32 matrix. They may be of a narrower form, as `formats.common_form` allows."""
    words, scales, zeros, factor = pieces
    if quantization.scales == "float32":
        scales = scale_values(scales)
        if not quantization.floats:
            scales = ((scales.view(int32) + (_DROPPED_BITS + 1) // 2) & ~_DROPPED_BITS).view(float32)
    octets = _rows_as(scales.to(SCALE_DTYPES[quantization.scales]), uint8)
    parts = [words, _rows_as(pad(octets, (0, -octets.shape[1] % 4)), int32)]
    if quantization.zeros:
        zeros = torch.full(scales.shape, 1 << quantization.bits - 1) if zeros is None else zeros
        parts.append(pack_levels(zeros, quantization.bits))
    if factor is not None:
        parts.append(factor.float().view(-1, 1).view(int32).expand(len(words), 1))
    return torch.cat([*parts, words.new_zeros(len(words), -sum(part.shape[1] for part in parts) % 4)], dim=1)


def take_apart(matrix: Tensor, quantization: Quantization, inputs: int) -> Pieces:
    words, sides = matrix.tensor_split([quantization.level_words(inputs)], dim=1)
    groups = inputs // quantization.group
    scale_words = quantization.scale_words(inputs)
    return Pieces(
        words,
        _rows_as(sides[:, :scale_words], SCALE_DTYPES[quantization.scales])[:, :groups],
        unpack_levels(sides[:, scale_words:], quantization.bits)[:, :groups] if quantization.zeros else None,
        sides[:, scale_words, None].view(float32) if quantization.has_factor else None,
    )


def dequantize(matrix: Tensor, quantization: Quantization, inputs: int) -> Tensor:
    """The matrix's weights as float32."""
    words, scales, zeros, factor = take_apart(matrix, quantization, inputs)
    levels = torch.unflatten(unpack_levels(words, quantization.bits), 1, (-1, quantization.group))
    if quantization.floats:
        values = _FP4[levels.int()] if quantization.bits == 4 else levels.view(torch.float8_e4m3fn).float()
    else:
        values = levels.float() - (1 << quantization.bits - 1 if zeros is None else zeros[..., None])
    scales = scale_values(scales) if factor is None else scale_values(scales) * factor
    return (values * scales[..., None]).flatten(1)


def levels_and_sides(matrix: Tensor, quantization: Quantization, inputs: int) -> tuple[Tensor, Tensor]:
    """Views of all that a kernel set must keep of a matrix."""
    words = quantization.level_words(inputs)
    return matrix[:, :words], matrix[:: quantization.sharing_rows, words : words + quantization.side_words(inputs)]


def compact(matrix: Tensor, quantization: Quantization, inputs: int) -> Tensor:
    """A run of words with the size that `formats.matrix_bytes` gives: all rows' levels, and then their sides."""
    levels, sides = levels_and_sides(matrix, quantization, inputs)
    return torch.cat([levels.flatten(), sides.flatten(), sides.new_zeros(-sides.numel() % 4)])


def expand(words: Tensor, quantization: Quantization, outputs: int, inputs: int) -> Tensor:
    """The inverse of `compact`, but for the rows' padding."""
    levels, sides = words.tensor_split([outputs * quantization.level_words(inputs)])
    runs = outputs // quantization.sharing_rows
    sides = sides[: runs * quantization.side_words(inputs)].view(runs, -1)
    return torch.cat([levels.view(outputs, -1), sides.repeat_interleave(quantization.sharing_rows, dim=0)], dim=1)


def to_fp8(rows: Tensor, quantization: Quantization) -> Tensor:
    """Rows as FP8 rows. Each group of each row has its own scale, so no token affects another."""
    groups = rows.float().view(len(rows), rows.shape[1] // quantization.group, quantization.group)
    scales = (groups.abs().amax(2, keepdim=True) * (1 / FP8_MOST)).clamp_(min=FP8_LEAST_SCALE)
    levels = (groups / scales).to(torch.float8_e4m3fn).flatten(1)
    return join(quantization, Pieces(levels.view(int32), scales[:, :, 0]))


def int8_values(rows: Tensor, group: int) -> Tensor:
    """Rows rounded to int8 and scaled back, as float32. Each group of each row has its own scale."""
    groups = rows.float().view(len(rows), rows.shape[1] // group, group)
    largest = groups.abs().amax(2, keepdim=True).clamp_(min=_INT8_LEAST_SIZE)
    return ((groups * torch.div(_INT8_MOST, largest)).round_() * (largest * (1 / _INT8_MOST))).flatten(1)


def _rows_as(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes. Unlike `view`, it takes any strides."""
    flat = rows.flatten()
    flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(dtype).view(len(rows), rows.shape[1] * rows.element_size() // dtype.itemsize)
