"""The forms that an expert's weights can take. A quantized one changes only the kernel."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

GROUP_MULTIPLE = 32


class Quantization(NamedTuple):
    """A weight is (level - zero) * scale, with a scale and a zero for each `group` inputs of a row.

    Such a matrix is int32. A row is its unsigned levels, lowest bits first; then a word for each group, which is the
    scale's float32 with the zero in place of its lowest byte; then padding to 16 bytes.
    """

    bits: int  # 4 or 8
    group: int

    def level_words(self, inputs: int) -> int:
        return inputs * self.bits // 32

    def row_words(self, inputs: int) -> int:
        words = self.level_words(inputs) + inputs // self.group
        return words + -words % 4


@dataclass(frozen=True)
class ExpertFormat:
    width: int
    inner: int
    gated: Quantization | None = None  # of the gate and up matrices
    down: Quantization | None = None  # None if and only if `gated` is

    def matrix_bytes(self, element_bytes: int) -> tuple[int, int]:
        """Of the gate and up matrices together, and of the down matrix, without a kernel set's own padding."""
        if self.gated and self.down:
            return 8 * self.inner * self.gated.row_words(self.width), 4 * self.width * self.down.row_words(self.inner)
        return 2 * self.inner * self.width * element_bytes, self.width * self.inner * element_bytes

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """The inputs, bits and group of each of the two products. Plain weights have 0 bits."""
        return self.width, *(self.gated or (0, 0)), self.inner, *(self.down or (0, 0))
