"""The forms that weights can take, and the rules of routing. A quantized form changes only the kernel."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias, get_args

ActivationKind: TypeAlias = Literal["silu", "gpt_oss", "gelu_tanh", "relu2"]
ScaleType: TypeAlias = Literal["float32", "bfloat16", "float16", "e8m0", "e4m3"]

GROUP_MULTIPLE = 32  # of a quantized row's length, and of its groups' unless it is NVFP4
SCALE_BITS: dict[ScaleType, int] = {"float32": 32, "bfloat16": 16, "float16": 16, "e8m0": 8, "e4m3": 8}
SHARING_ROWS = 16
FP8_MOST = 448.0  # the largest e4m3 number
FP8_LEAST_SCALE = 2.0**-100  # of a group of zeros
_MOST_ROW_GROUP = 128  # of a row that is rounded to 8 bits


class Quantization(NamedTuple):
    """How a matrix is quantized: a weight is (level - zero) * scale, with a scale and a zero for each `group` inputs.

    A "level" is the number that is stored for a weight.
    On its way to a kernel set the matrix is int32. A row has these parts, each in whole words with the lowest bits
    first: its levels, its scales, any zeros, and any factor. Then it is padded to 16 bytes. The parts after the levels
    are its "side". A kernel set keeps the sides apart from the levels, and without the padding.

    Integer levels are unsigned, and their zeros are as wide as they are. Their scales have at most 16 significant bits.
    """

    bits: int  # 4 or 8
    group: int
    floats: bool = False  # the levels are e2m1 or e4m3 numbers, and have no zero
    scales: ScaleType = "float32"
    zeros: bool = False  # without them, an integer level's zero is the middle level
    shared: bool = False  # each run of 16 rows has the same float32 scales, which a kernel set keeps once
    # Each weight is rounded to the model's dtype, and the result has the bits of a plain matrix with those weights.
    # This does not hold where the rows are rounded to int8.
    rounded: bool = False

    @property
    def name(self) -> str:
        if not self.floats:
            return f"int{self.bits}"
        return "fp8" if self.bits == 8 else "nvfp4" if self.has_factor else "mxfp4"

    @property
    def has_factor(self) -> bool:
        """Whether a row has a float32 that multiplies all its scales. Only NVFP4 has."""
        return self.scales == "e4m3"

    @property
    def sharing_rows(self) -> int:
        return SHARING_ROWS if self.shared else 1

    @property
    def is_fp8(self) -> bool:
        """Whether the matrix can be multiplied with FP8 rows."""
        return self.floats and self.bits == 8 and not self.rounded

    @property
    def row_group(self) -> int:
        """How many elements share a scale in a row that is rounded to 8 bits for this matrix."""
        return math.gcd(self.group, _MOST_ROW_GROUP)

    @property
    def of_fp8_rows(self) -> "Quantization":
        """The form of "FP8 rows" for an FP8 matrix in this form. They are laid out as a quantized matrix is."""
        return Quantization(8, self.row_group, floats=True)

    def level_words(self, inputs: int) -> int:
        return inputs * self.bits // 32

    def scale_words(self, inputs: int) -> int:
        return -(-(inputs // self.group) * SCALE_BITS[self.scales] // 32)

    def side_words(self, inputs: int) -> int:
        zero_words = -(-(inputs // self.group) * self.bits // 32) if self.zeros else 0
        return self.scale_words(inputs) + zero_words + (1 if self.has_factor else 0)

    def row_words(self, inputs: int) -> int:
        words = self.level_words(inputs) + self.side_words(inputs)
        return words + -words % 4

    def shared_if(self, rows: Sequence[int]) -> "Quantization":
        """The form of these rows of the matrix. They share their scales only if whole runs were taken."""
        if not self.shared:
            return self
        if isinstance(rows, range):
            return self._replace(shared=rows.step == 1 and rows.start % SHARING_ROWS == len(rows) % SHARING_ROWS == 0)
        runs = [row // SHARING_ROWS for row in rows]
        whole_runs = [run for run in runs[::SHARING_ROWS] for _ in range(SHARING_ROWS)]
        return self._replace(shared=runs == whole_runs)


PLAIN = Quantization(0, 0)  # how kernels are told that there is none
MXFP4 = Quantization(4, 32, floats=True, scales="e8m0")
NVFP4 = Quantization(4, 16, floats=True, scales="e4m3")


def common_form(forms: Iterable[Quantization | None]) -> Quantization | None:
    """The form that holds matrices of all these forms without loss, if their levels and groups are alike."""
    [first, *others] = set(forms)
    for other in others:
        if not first or not other or (first.name, first.group) != (other.name, other.group):
            return None
        scales = first.scales if first.scales == other.scales else "float32"
        first = first._replace(scales=scales, zeros=first.zeros or other.zeros, shared=first.shared and other.shared)
    return first


def matrix_bytes(outputs: int, inputs: int, quantization: Quantization | None, element_bytes: int) -> int:
    """The size of a packed matrix. A quantized one is padded to 16 bytes."""
    if not quantization:
        return outputs * inputs * element_bytes
    side_words = outputs // quantization.sharing_rows * quantization.side_words(inputs)
    return 4 * (outputs * quantization.level_words(inputs) + side_words + -side_words % 4)


def row_numbers(inputs: int, quantization: Quantization | None) -> tuple[int, ...]:
    """The fields of the C++ struct `RowFormat`."""
    form = quantization or PLAIN
    scales = get_args(ScaleType).index(form.scales)
    return inputs, form.bits, form.group, form.floats, scales, form.zeros, form.shared, form.rounded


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
    down: Quantization | None = None
    activation: Activation = SILU
    biased: bool = False
    ordered: bool = False  # whether gate and up take a row's elements in an order of their own, as `Matrix.order` says

    @property
    def first_outputs(self) -> int:
        """The rows of the gate matrix, if there is one, and of the up matrix together."""
        return (self.activation.matrices - 1) * self.inner

    @property
    def biases(self) -> int:
        """The number of float32 biases that end an expert: those of gate, up and down, in that order."""
        return self.first_outputs + self.width if self.biased else 0

    def part_bytes(self, element_bytes: int) -> tuple[int, int, int, int]:
        """The sizes of the gate and up matrices together, of the down matrix, of the order, and of the biases."""
        gated_bytes = matrix_bytes(self.first_outputs, self.width, self.gated, element_bytes)
        down_bytes = matrix_bytes(self.width, self.inner, self.down, element_bytes)
        return gated_bytes, down_bytes, 4 * self.width if self.ordered else 0, 4 * self.biases

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """The fields as the C++ binding takes them."""
        products = *row_numbers(self.width, self.gated), *row_numbers(self.inner, self.down)
        limit, alpha, kind = self.activation.numbers
        return *products, limit, alpha, self.biased, kind, self.ordered


@dataclass(frozen=True)
class Heads:
    """The heads of a grouped-query attention."""

    query_heads: int
    kv_heads: int
    dim: int
    window: int = 0  # how many tokens one sees, itself included; 0 for all


INT8_CACHE_GROUP = 32  # the elements of a cached key, value or latent that share a scale


def int8_part_bytes(width: int) -> int:
    """The memory of one token's key, value or part of a latent in an int8 cache: whole groups, and a scale for each."""
    return -(-width // INT8_CACHE_GROUP) * (INT8_CACHE_GROUP + 2)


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
