"""The forms in which checkpoints store a matrix. Each has a shape, extents, and the quantization that kernels see."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from moesaic.workers.kernels.formats import GROUP_MULTIPLE, Quantization
from moesaic.workers.models.checkpoint.index import Extent


@dataclass(frozen=True)
class _Matrix:
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Packed(_Matrix):
    """Integer levels, as compressed-tensors has them, or MXFP4."""

    quantization: Quantization
    levels: Extent
    scales: Extent  # MXFP4's are bytes: exponents, plus 127
    zeros: Extent | None  # signed bytes, or packed like levels but down the columns; None if symmetric

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.levels, self.scales, *([self.zeros] if self.zeros else [])


@dataclass(frozen=True)
class BlockScaled(_Matrix):
    """FP8, with a scale for each block. The last block of either side may be short."""

    levels: Extent
    scales: Extent
    block: tuple[int, int]

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.levels, self.scales

    @property
    def quantization(self) -> Quantization | None:
        """None for a width that no kernel takes, which is widened as it is read."""
        group = math.gcd(self.shape[1], self.block[1])
        return None if group % GROUP_MULTIPLE else Quantization(8, group, floats=True)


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
        return self.source.quantization


Weight: TypeAlias = Extent | Packed | BlockScaled | Picked


def pick(source: Weight, rows: range | tuple[int, ...], transposed: bool = False) -> Picked:
    return Picked((len(rows), *(source.shape[:1] if transposed else source.shape[1:])), source, rows, transposed)
