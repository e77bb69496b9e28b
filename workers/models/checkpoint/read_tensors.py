"""Reading weights into tensors."""

import mmap
from collections.abc import Sequence

import torch
from torch import Tensor, float32, int32

from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.silence import note_progress
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.kernels.memory import HUGE_PAGE_BYTES, allocate
from moesaic.workers.kernels.quantized import Pieces, dequantize, join, pack_levels, scale_values, unpack_levels
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes, read_extents
from moesaic.workers.models.checkpoint.stored_formats import (
    BlockScaled,
    Packed,
    Picked,
    TransposedHeads,
    Weight,
    shuffled_source,
)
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
_PIECE_BYTES = 8 << 20
_MOST_FP8_SCALE = 256  # the CPU's kernels fold 2^117 into it
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word that holds each of its eight outputs


def read_tensor(weight: Weight, dtype: torch.dtype, quantization: Quantization | None = None) -> Tensor:
    """A weight's values, whatever form they are stored in. With a `quantization`, its words in that form instead,
    with the columns in the order that `read_order` gives.
    """
    note_progress()
    return _Stored(weight.extents).matrix(weight, dtype, quantization)


def read_rows(extents: Sequence[Extent], first: int, out: Tensor) -> None:
    """Fill `out` with the rows from `first` on of the matrix that the extents make when stacked, a piece at a time."""
    start = -first  # of each extent, as a row of `out`
    for extent in extents:
        step = max(_PIECE_BYTES * extent.shape[0] // max(extent.nbytes, 1), 1)
        end = min(start + extent.shape[0], len(out))
        for row in range(max(start, 0), end, step):
            stop = min(row + step, end)
            piece = extent.rows(row - start, stop - start)
            out[row:stop] = read_tensor(piece, DTYPES[piece.dtype])
        start += extent.shape[0]


def read_order(weight: Weight) -> Tensor | None:
    """The `Matrix.order` of a packed weight."""
    source = shuffled_source(weight)
    return _Stored([source.group_ids]).order(source) if source and source.group_ids else None


def read_expert(
    weights: ExpertWeights, dtype: torch.dtype, buffer: memoryview | None = None, direct: bool = False
) -> list[Tensor]:
    """An expert's parts, as `Kernels.pack_expert` takes them. They may lie in `buffer`."""
    stored = _Stored(weights.extents, buffer, direct)
    parts = [stored.matrix(weight, dtype, weights.format.gated) for weight in weights.matrices[:-1]]
    if down := shuffled_source(weights.down):  # the hidden elements are then made in the order that it takes
        parts = [part[stored.order(down)] for part in parts]
    parts.append(stored.matrix(weights.down, dtype, weights.format.down))
    if weights.format.ordered:
        parts.append(_common_order(stored, weights.matrices[:-1]))
    biases = [stored.matrix(bias, float32, None) for bias in weights.biases]
    return [*parts, torch.cat(biases)] if biases else parts


def new_read_buffer(size_bytes: int) -> memoryview:
    """A buffer for direct reads. With huge pages, a read reaches the disk in a few pieces and not in hundreds."""
    if size_bytes < HUGE_PAGE_BYTES:  # `allocate` would not start it on a page
        return memoryview(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE))
    return allocate((size_bytes,), torch.uint8).numpy().data


def _common_order(stored: "_Stored", matrices: Sequence[Weight]) -> Tensor:
    """The column order of gate and up. GPTQ derives an order from a matrix's inputs, so theirs must be equal."""
    first, *others = filter(None, map(shuffled_source, matrices))
    order = stored.order(first)
    for other in others:
        if other.group_ids and not torch.equal(stored.order(other), order):
            raise CheckpointError(f"{other.group_ids.name} in {other.group_ids.path} differs from the gate matrix's")
    return order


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
        if isinstance(weight, TransposedHeads):
            return self._transposed_heads(weight, dtype, quantization)
        if weight not in self._unpacked:
            if isinstance(weight, BlockScaled):
                own = self._block_scaled(weight, quantization)
            else:
                own = self._packed(weight, quantization)
            self._unpacked[weight] = own if quantization else own.to(dtype)
        return self._unpacked[weight]

    def order(self, weight: Packed) -> Tensor:
        return self._group_ids(weight).argsort(stable=True).int()

    def _transposed_heads(
        self, weight: TransposedHeads, dtype: torch.dtype, quantization: Quantization | None
    ) -> Tensor:
        def transpose(matrix: Tensor, step: int = 1) -> Tensor:
            heads = matrix.view(weight.heads, -1, matrix.shape[1])
            return heads[:, : weight.shape[1] : step].mT.contiguous().flatten(0, 1)

        if not (quantization and isinstance(weight.source, BlockScaled)):
            return transpose(self.matrix(weight.source, dtype, None))
        levels, scales = self._levels_and_scales(weight.source, 1)
        words = transpose(levels.view(torch.uint8)).view(int32)
        return join(quantization, Pieces(words, transpose(scales, quantization.group)))

    def _block_scaled(self, weight: BlockScaled, quantization: Quantization | None) -> Tensor:
        levels, scales = self._levels_and_scales(weight, quantization.group if quantization else 1)
        return join(quantization, Pieces(levels.view(int32), scales)) if quantization else levels.float() * scales

    def _levels_and_scales(self, weight: BlockScaled, group: int) -> tuple[Tensor, Tensor]:
        """The FP8 levels, and the scales expanded to one for each `group` inputs of each row."""
        outputs, inputs = weight.shape
        levels = self._tensors[weight.levels]
        scales = scale_values(self._tensors[weight.scales])
        if not scales.abs().max() < _MOST_FP8_SCALE:
            raise CheckpointError(f"{weight.scales.name} in {weight.scales.path} has a scale of {scales.abs().max():g}")
        if weight.transposed:
            levels, scales = levels.view(torch.uint8).T.contiguous().view(levels.dtype), scales.T
        scales = scales.reshape(-(-outputs // weight.block[0]), -1)[
            :, torch.arange(0, inputs, group) // weight.block[1]
        ]
        return levels, scales[torch.arange(outputs) // weight.block[0]]

    def _packed(self, weight: Packed, quantization: Quantization | None) -> Tensor:
        inputs = weight.shape[1]
        pieces = self._in_rows(weight) if weight.packing == "rows" else self._transposed(weight)
        form = quantization or weight.quantization or weight.form._replace(group=1)
        group_ids, order = self._group_ids(weight).sort(stable=True)
        if weight.is_shuffled:
            pieces = pieces._replace(words=pack_levels(unpack_levels(pieces.words, form.bits)[:, order], form.bits))
        group_ids = group_ids[:: form.group]
        if form.group != weight.form.group:
            zeros = None if pieces.zeros is None else pieces.zeros[:, group_ids]
            pieces = pieces._replace(scales=pieces.scales[:, group_ids], zeros=zeros)
        words = join(form, pieces)
        if quantization:
            return words
        values = dequantize(words, form, inputs)
        return values[:, order.argsort()] if weight.is_shuffled else values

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
