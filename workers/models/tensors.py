"""Reading weights into tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moesaic.workers.kernels.quantized import dequantize, join, unpack_levels
from moesaic.workers.models.checkpoint import Extent
from moesaic.workers.models.compressed import Packed, Weight
from moesaic.workers.models.shards import buffer_bytes, read_extents

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


def read_tensor(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Its values, whatever form they are stored in."""
    buffer = torch.empty(buffer_bytes(weight.extents), dtype=torch.uint8).numpy().data
    [tensor] = read_matrices([weight], dtype, buffer, direct=False)
    return dequantize(tensor, weight.quantization, weight.shape[1]).to(dtype) if isinstance(weight, Packed) else tensor


def read_matrices(weights: Sequence[Weight], dtype: torch.dtype, buffer: memoryview, direct: bool) -> list[Tensor]:
    """As `Kernels.pack_expert` takes them: in `dtype`, or still quantized. They may lie in `buffer`."""
    extents = [extent for weight in weights for extent in weight.extents]
    stored = {
        extent: torch.frombuffer(buffer, dtype=DTYPES[extent.dtype], count=extent.elements, offset=at).view(
            extent.shape
        )
        for extent, at in zip(extents, read_extents(extents, buffer, direct), strict=True)
    }
    return [_join(weight, stored) if isinstance(weight, Packed) else stored[weight].to(dtype) for weight in weights]


def _join(weight: Packed, stored: dict[Extent, Tensor]) -> Tensor:
    bits = weight.quantization.bits
    zeros: Tensor | int = 1 << bits - 1  # what the format adds to a signed value
    if weight.zeros and weight.zeros.dtype == "I8":
        zeros = stored[weight.zeros].int() + zeros
    elif weight.zeros:
        zeros = unpack_levels(stored[weight.zeros].T.flatten()[None], bits).view(weight.zeros.shape[1], -1).T
        zeros = zeros[: weight.shape[0]]
    return join(stored[weight.levels], stored[weight.scales], zeros)
