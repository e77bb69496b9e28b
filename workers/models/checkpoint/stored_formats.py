"""The forms in which checkpoints store a matrix. Each has a shape, extents, and the quantization that kernels see."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from moesaic.workers.kernels.formats import GROUP_MULTIPLE, SHARING_ROWS, Quantization
from moesaic.workers.models.checkpoint.index import Extent

Packing: TypeAlias = Literal["rows", "gptq", "gptq_v2", "awq"]  # "rows" is that of `Quantization`


@dataclass(frozen=True)
class _Matrix:
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Packed(_Matrix):
    """Levels of four bits or integers of eight, with a scale for each group of a row. The last group may be short."""

    form: Quantization
    levels: Extent
    scales: Extent
    zeros: Extent | None = None  # compressed-tensors has signed bytes, or words that are packed down the columns
    factor: Extent | None = None  # NVFP4's one number for the whole matrix
    divides: bool = False  # whether the scales are divided by that, and not multiplied
    packing: Packing = "rows"
    group_ids: Extent | None = None  # for each input
    is_shuffled: bool = False  # whether those are out of order, in which case the columns are sorted by group

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.levels, self.scales, *filter(None, (self.zeros, self.factor, self.group_ids))

    @property
    def quantization(self) -> Quantization | None:
        """None for a matrix that no kernel takes, which is widened as it is read."""
        group = math.gcd(self.shape[1], self.form.group)
        if (self.shape[1] if self.form.has_factor else group) % GROUP_MULTIPLE:
            return None
        return self.form if group == self.form.group else self.form._replace(group=group)


@dataclass(frozen=True)
class BlockScaled(_Matrix):
    """FP8, with a scale for each block, which may be a row or the whole. The last block of either side may be short."""

    levels: Extent
    scales: Extent
    block: tuple[int, int]
    transposed: bool = False  # whether both tensors are stored so

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.levels, self.scales

    @property
    def form(self) -> Quantization:
        shared = self.shape[0] % SHARING_ROWS == self.block[0] % SHARING_ROWS == 0
        return Quantization(8, math.gcd(self.shape[1], self.block[1]), floats=True, shared=shared)

    @property
    def quantization(self) -> Quantization | None:
        """None for a width that no kernel takes, which is widened as it is read."""
        form = self.form
        return None if form.group % GROUP_MULTIPLE else form


@dataclass(frozen=True)
class Picked(_Matrix):
    """Some rows of a matrix or of its transpose, or some elements of a vector."""

    source: "Weight"
    rows: range | tuple[int, ...]
    transposed: bool = False

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.source.extents

    @property
    def quantization(self) -> Quantization | None:
        form = self.source.quantization
        return form and form.shared_if(self.rows)


@dataclass(frozen=True)
class TransposedHeads(_Matrix):
    """The transposes of the first `shape[1]` rows of each head's part of a matrix, one below the other."""

    source: "Weight"
    heads: int

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.source.extents

    @property
    def as_stored(self) -> Picked:
        """The same rows, not transposed."""
        rows = range(self.source.shape[0])
        return pick(self.source, tuple(row for row in rows if row % (len(rows) // self.heads) < self.shape[1]))

    @property
    def quantization(self) -> Quantization | None:
        """None unless the source is in FP8 blocks. Any other's scales would cover columns, which no kernel takes."""
        source = self.source
        if not isinstance(source, BlockScaled):
            return None
        group = math.gcd(source.block[0], source.shape[0] // self.heads, self.shape[1])
        shared = source.shape[1] % SHARING_ROWS == source.block[1] % SHARING_ROWS == 0
        return None if group % GROUP_MULTIPLE else Quantization(8, group, floats=True, shared=shared)


Weight: TypeAlias = Extent | Packed | BlockScaled | Picked | TransposedHeads


def shuffled_source(weight: Weight) -> Packed | None:
    """The matrix whose group ids give the order of this one's columns while it is packed, if they have one."""
    if isinstance(weight, Picked):
        return shuffled_source(weight.source)
    return weight if isinstance(weight, Packed) and weight.is_shuffled and weight.quantization else None


def pick(source: Weight, rows: range | tuple[int, ...], transposed: bool = False) -> Picked:
    return Picked((len(rows), *(source.shape[:1] if transposed else source.shape[1:])), source, rows, transposed)


def row_range(source: Weight, start: int, stop: int) -> Weight:
    """A matrix's rows from `start` to `stop`. If it is not quantized, only those rows are read."""
    if (start, stop) == (0, source.shape[0]):
        return source
    if isinstance(source, Picked):
        return pick(source.source, source.rows[start:stop], source.transposed)
    return source.rows(start, stop) if isinstance(source, Extent) else pick(source, range(start, stop))
