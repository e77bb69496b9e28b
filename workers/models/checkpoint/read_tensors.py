"""Reading weights into tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor, float32, int32

from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.silence import note_progress
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.kernels.quantized import Pieces, dequantize, join, pack_levels, scale_values, unpack_levels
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
    "F8_E8M0": torch.uint8,  # exponents, plus 127
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_MOST_FP8_SCALE = 256  # the CPU's kernels fold 2^117 into it
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word that holds each of its eight outputs


def read_tensor(weight: Weight, dtype: torch.dtype, quantization: Quantization | None = None) -> Tensor:
    """A weight's values, whatever form they are stored in. With a `quantization`, its words in that form instead."""
    note_progress()
    return _Stored(weight.extents).matrix(weight, dtype, quantization)


def read_expert(
    weights: ExpertWeights, dtype: torch.dtype, buffer: memoryview | None = None, direct: bool = False
) -> list[Tensor]:
    """An expert's parts, as `Kernels.pack_expert` takes them. They may lie in `buffer`."""
    stored = _Stored(weights.extents, buffer, direct)
    parts = [stored.matrix(weight, dtype, weights.format.gated) for weight in weights.matrices[:-1]]
    parts.append(stored.matrix(weights.down, dtype, weights.format.down))
    biases = [stored.matrix(bias, float32, None) for bias in weights.biases]
    return [*parts, torch.cat(biases)] if biases else parts


class _Stored:
    """Some extents' tensors, read together."""

    def __init__(self, extents: Sequence[Extent], buffer: memoryview | None = None, direct: bool = False) -> None:
        buffer = buffer or torch.empty(buffer_bytes(extents), dtype=torch.uint8).numpy().data
        self._tensors = {
            own: torch.frombuffer(buffer, dtype=DTYPES[own.dtype], count=own.elements, offset=at).view(own.shape)
            for own, at in zip(extents, read_extents(extents, buffer, direct), strict=True)
        }
        self._unpacked: dict[Packed | BlockScaled, Tensor] = {}  # gate and up may be picked from one

    def matrix(self, weight: Weight, dtype: torch.dtype, quantization: Quantization | None) -> Tensor:
        if isinstance(weight, Extent):
            return self._tensors[weight].to(dtype)
        if isinstance(weight, Picked):
            source = self.matrix(weight.source, dtype, quantization)
            rows = weight.rows
            picked = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)
            return (source.T if weight.transposed else source)[picked].contiguous()
        if weight not in self._unpacked:
            if isinstance(weight, BlockScaled):
                own = self._block_scaled(weight, quantization)
            else:
                own = self._packed(weight, quantization)
            self._unpacked[weight] = own if quantization else own.to(dtype)
        return self._unpacked[weight]

    def _block_scaled(self, weight: BlockScaled, quantization: Quantization | None) -> Tensor:
        outputs, inputs = weight.shape
        levels = self._tensors[weight.levels]
        scales = scale_values(self._tensors[weight.scales])
        if not scales.abs().max() < _MOST_FP8_SCALE:
            raise CheckpointError(f"{weight.scales.name} in {weight.scales.path} has a scale of {scales.abs().max():g}")
        if weight.transposed:
            levels, scales = levels.view(torch.uint8).T.contiguous().view(levels.dtype), scales.T
        columns = torch.arange(0, inputs, quantization.group if quantization else 1) // weight.block[1]
        scales = scales.reshape(-(-outputs // weight.block[0]), -1)[:, columns][
            torch.arange(outputs) // weight.block[0]
        ]
        return join(quantization, Pieces(levels.view(int32), scales)) if quantization else levels.float() * scales

    def _packed(self, weight: Packed, quantization: Quantization | None) -> Tensor:
        inputs = weight.shape[1]
        pieces = self._in_rows(weight) if weight.packing == "rows" else self._transposed(weight)
        form = quantization or weight.quantization or weight.form._replace(group=1)
        group_ids = self._group_ids(weight)[:: form.group]
        if form.group != weight.form.group:
            zeros = None if pieces.zeros is None else pieces.zeros[:, group_ids]
            pieces = pieces._replace(scales=pieces.scales[:, group_ids], zeros=zeros)
        words = join(form, pieces)
        return words if quantization else dequantize(words, form, inputs)

    def _group_ids(self, weight: Packed) -> Tensor:
        """Each input's group."""
        in_order = torch.arange(weight.shape[1]) // weight.form.group
        if not weight.group_ids:
            return in_order
        ids = self._tensors[weight.group_ids].long()
        if not torch.equal(ids.sort().values if weight.is_shuffled else ids, in_order):
            fault = "does not fill its groups evenly" if weight.is_shuffled else "is shuffled, but desc_act is not set"
            raise CheckpointError(f"{weight.group_ids.name} in {weight.group_ids.path} {fault}")
        return ids

    def _in_rows(self, weight: Packed) -> Pieces:
        bits = weight.form.bits
        zeros = factor = None
        if weight.zeros and weight.zeros.dtype == "I8":
            zeros = self._tensors[weight.zeros].int() + (1 << bits - 1)
        elif weight.zeros:
            zeros = unpack_levels(self._tensors[weight.zeros].T, bits).T[: weight.shape[0]]
        if weight.factor:
            factor = self._tensors[weight.factor].float()
            factor = 1 / factor if weight.divides else factor
        return Pieces(self._tensors[weight.levels].flatten(1).view(int32), self._tensors[weight.scales], zeros, factor)

    def _transposed(self, weight: Packed) -> Pieces:
        assert weight.zeros
        bits = weight.form.bits
        levels, scales, zeros = (self._tensors[own] for own in (weight.levels, weight.scales, weight.zeros))
        if weight.packing == "awq":
            return Pieces(pack_levels(_awq_levels(levels), bits), scales.T, _awq_levels(zeros))
        if weight.packing == "gptq":  # 1 was taken from every field of a word at once, so a zero of 0 borrowed
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        return Pieces(levels.T, scales.T, unpack_levels(zeros, bits).T)


def _awq_levels(words: Tensor) -> Tensor:
    """From [any, outputs / 8] words to [outputs, any] levels."""
    return unpack_levels(words, 4).view(len(words), -1, 8)[..., _AWQ_FIELDS].flatten(1).T.contiguous()
