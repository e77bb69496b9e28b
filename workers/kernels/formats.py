"""The forms that weights can take, and the rules of routing. A quantized form changes only the kernel."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

GROUP_MULTIPLE = 32
FP8_MOST = 448.0  # the largest e4m3 number
FP8_LEAST_SCALE = 2.0**-100  # of a group of zeros
_FP8_ROW_GROUP = 128


class Quantization(NamedTuple):
    """How a matrix is quantized: a weight is (level - zero) * scale, with a scale and a zero for each `group` inputs.

    The matrix is int32. A row is its levels, lowest bits first; then a word for each group, which is the scale's
    float32; then padding to 16 bytes. Integer levels are unsigned, and their zero takes the scale's lowest byte.
    """

    bits: int  # 4 or 8
    group: int
    floats: bool = False  # the levels are e2m1 or e4m3 numbers, and have no zero

    def level_words(self, inputs: int) -> int:
        return inputs * self.bits // 32

    def row_words(self, inputs: int) -> int:
        words = self.level_words(inputs) + inputs // self.group
        return words + -words % 4

    @property
    def is_fp8(self) -> bool:
        return self.floats and self.bits == 8

    @property
    def of_fp8_rows(self) -> "Quantization":
        """The form of "FP8 rows" for an FP8 matrix in this form. They are laid out as a quantized matrix is."""
        return Quantization(8, math.gcd(self.group, _FP8_ROW_GROUP), floats=True)


PLAIN = Quantization(0, 0)  # how kernels are told that there is none


def row_bytes(inputs: int, quantization: Quantization | None, element_bytes: int) -> int:
    return 4 * quantization.row_words(inputs) if quantization else inputs * element_bytes


class Clamp(NamedTuple):
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), with gate at most `limit` and up within it."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class ExpertFormat:
    """An expert's shape, quantization and activation function."""

    width: int
    inner: int
    gated: Quantization | None = None  # of the gate and up matrices
    down: Quantization | None = None  # None if and only if `gated` is
    clamp: Clamp | None = None  # without one, the activation is silu(gate) * up
    biased: bool = False

    @property
    def biases(self) -> int:
        """The number of float32 biases that follow the matrices: those of gate, up and down, in that order."""
        return 2 * self.inner + self.width if self.biased else 0

    def part_bytes(self, element_bytes: int) -> tuple[int, int, int]:
        """The unpadded sizes of the gate and up matrices together, of the down matrix, and of the biases."""
        gated_bytes = 2 * self.inner * row_bytes(self.width, self.gated, element_bytes)
        down_bytes = self.width * row_bytes(self.inner, self.down, element_bytes)
        return gated_bytes, down_bytes, 4 * self.biases

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """The fields in the order of the C++ struct."""
        products = self.width, *(self.gated or PLAIN), self.inner, *(self.down or PLAIN)
        return *products, *(self.clamp or (0, 0)), self.biased


@dataclass(frozen=True)
class Heads:
    """The heads of a grouped-query attention."""

    query_heads: int
    kv_heads: int
    dim: int
    window: int = 0  # how many tokens one sees, itself included; 0 for all


class Routing(NamedTuple):
    """How the gate picks a token's experts.

    The `top_k` with the highest merit are picked, and a tie goes to the lower id. Merit is an expert's logit, or with
    `sigmoid` the logit's sigmoid plus the expert's bias. Its weight is the logit's softmax, or that sigmoid alone.
    """

    top_k: int
    groups: int = 1  # of neighbouring experts, ranked by their best logit, or with `sigmoid` by their two best merits
    top_groups: int = 1  # that a token may pick from
    sigmoid: bool = False
    normalizes: bool = True  # the picked weights, to a sum of 1
    scale: float = 1.0  # multiplies the weights last
