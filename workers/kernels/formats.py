"""The forms that weights can take, and the rules of routing. A quantized form changes only the kernel."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias, get_args

ActivationKind: TypeAlias = Literal["silu", "gpt_oss", "gelu_tanh", "relu2"]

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


@dataclass(frozen=True)
class Activation:
    """What an expert computes between its matrices.

    - `silu`: silu(gate) * up
    - `gpt_oss`: gate * sigmoid(alpha * gate) * (up + 1)
    - `gelu_tanh`: gelu(gate) * up, with the tanh approximation of GELU
    - `relu2`: relu(up)², with no gate matrix

    With a `limit`, gate is first clamped to at most that, and up to within it.
    """

    kind: ActivationKind = "silu"
    limit: float = 0.0
    alpha: float = 1.0

    @property
    def is_gated(self) -> bool:
        return self.kind != "relu2"

    @property
    def matrices(self) -> int:
        """How many an expert has."""
        return 3 if self.is_gated else 2

    @property
    def numbers(self) -> tuple[float, ...]:
        return self.limit, self.alpha, get_args(ActivationKind).index(self.kind)


SILU = Activation()


@dataclass(frozen=True)
class ExpertFormat:
    """An expert's shape, quantization and activation function."""

    width: int
    inner: int
    gated: Quantization | None = None  # of the gate and up matrices
    down: Quantization | None = None  # None if and only if `gated` is
    activation: Activation = SILU
    biased: bool = False

    @property
    def first_outputs(self) -> int:
        """The rows of the gate matrix, if there is one, and of the up matrix together."""
        return (self.activation.matrices - 1) * self.inner

    @property
    def biases(self) -> int:
        """The number of float32 biases that follow the matrices: those of gate, up and down, in that order."""
        return self.first_outputs + self.width if self.biased else 0

    def part_bytes(self, element_bytes: int) -> tuple[int, int, int]:
        """The unpadded sizes of the gate and up matrices together, of the down matrix, and of the biases."""
        gated_bytes = self.first_outputs * row_bytes(self.width, self.gated, element_bytes)
        down_bytes = self.width * row_bytes(self.inner, self.down, element_bytes)
        return gated_bytes, down_bytes, 4 * self.biases

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """The fields as the C++ binding takes them."""
        products = self.width, *(self.gated or PLAIN), self.inner, *(self.down or PLAIN)
        limit, alpha, kind = self.activation.numbers
        return *products, limit, alpha, self.biased, kind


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
