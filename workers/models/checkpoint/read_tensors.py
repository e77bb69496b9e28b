"""Reading weights into tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor, float32, int32

from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.silence import note_progress
from moesaic.workers.kernels.quantized import dequantize, join, unpack_levels
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes, read_extents
from moesaic.workers.models.checkpoint.stored_formats import BlockScaled, Packed, Picked, Weight
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_MOST_FP8_SCALE = 256  # the CPU's kernels fold 2^117 into it


def read_tensor(weight: Weight, dtype: torch.dtype, quantized: bool = False) -> Tensor:
    """A weight's values, whatever form they are stored in. With `quantized`, its packed words instead."""
    note_progress()
    return _Stored(weight.extents).matrix(weight, dtype, quantized)


def read_expert(
    weights: ExpertWeights, dtype: torch.dtype, buffer: memoryview | None = None, direct: bool = False
) -> list[Tensor]:
    """An expert's parts, as `Kernels.pack_expert` takes them. They may lie in `buffer`."""
    stored = _Stored(weights.extents, buffer, direct)
    parts = [stored.matrix(weight, dtype, bool(weights.format.gated)) for weight in weights.matrices]
    biases = [stored.matrix(bias, float32, False) for bias in weights.biases]
    return [*parts, torch.cat(biases)] if biases else parts


class _Stored:
    """Some extents' tensors, read together."""

    def __init__(self, extents: Sequence[Extent], buffer: memoryview | None = None, direct: bool = False) -> None:
        buffer = buffer or torch.empty(buffer_bytes(extents), dtype=torch.uint8).numpy().data
        self._tensors = {
            own: torch.frombuffer(buffer, dtype=DTYPES[own.dtype], count=own.elements, offset=at).view(own.shape)
            for own, at in zip(extents, read_extents(extents, buffer, direct), strict=True)
        }
        self._joined: dict[Packed, Tensor] = {}  # gate and up may be picked from one

    def matrix(self, weight: Weight, dtype: torch.dtype, quantized: bool) -> Tensor:
        if isinstance(weight, Extent):
            return self._tensors[weight].to(dtype)
        if isinstance(weight, Picked):
            source = self.matrix(weight.source, dtype, quantized)
            rows = weight.rows
            picked = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)
            return (source.T if weight.transposed else source)[picked].contiguous()
        if isinstance(weight, BlockScaled):
            return self._block_scaled(weight, dtype, quantized)
        if weight not in self._joined:
            self._joined[weight] = self._join(weight)
        words = self._joined[weight]
        return words if quantized else dequantize(words, weight.quantization, weight.shape[1]).to(dtype)

    def _block_scaled(self, weight: BlockScaled, dtype: torch.dtype, quantized: bool) -> Tensor:
        outputs, inputs = weight.shape
        levels, scales = self._tensors[weight.levels], self._tensors[weight.scales]
        if not scales.abs().max() < _MOST_FP8_SCALE:
            raise CheckpointError(f"{weight.scales.name} in {weight.scales.path} has a scale of {scales.abs().max():g}")
        step = weight.quantization.group if quantized and weight.quantization else 1
        scales = scales[torch.arange(outputs) // weight.block[0]][:, torch.arange(0, inputs, step) // weight.block[1]]
        return join(levels.view(int32), scales, None) if quantized else (levels.float() * scales).to(dtype)

    def _join(self, weight: Packed) -> Tensor:
        bits = weight.quantization.bits
        levels, scales = self._tensors[weight.levels], self._tensors[weight.scales]
        if weight.quantization.floats:
            return join(levels.flatten(1).view(int32), (scales.int() << 23).view(float32), None)
        zeros: Tensor | int = 1 << bits - 1  # what the format adds to a signed value
        if weight.zeros and weight.zeros.dtype == "I8":
            zeros = self._tensors[weight.zeros].int() + zeros
        elif weight.zeros:
            zeros = unpack_levels(self._tensors[weight.zeros].T.flatten()[None], bits).view(weight.zeros.shape[1], -1).T
            zeros = zeros[: weight.shape[0]]
        return join(levels, scales, zeros)
