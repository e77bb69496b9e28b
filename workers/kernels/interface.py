"""The operations that a kernel set provides.

Dimensions: T tokens in the step, S sequences, W the model's width, E experts, K experts per token,
I an expert's inner width, H query heads, G KV heads, D a head's width, R the part of it that rotates,
L a latent's rank.

"Rows" are in the model's dtype: they are what enters a matrix multiplication or crosses a link. The residual
stream and the results of multiplications are float32. Indices are int32.

Every kernel set keeps one rule: a token's result has the same bits whatever else is in the call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from moesaic.workers.kernels.extensions import SomeExtension
from moesaic.workers.kernels.formats import ExpertFormat, Heads, Quantization, Routing

ABSENT = -1  # in place of the slot of an expert that may not be asked for
LATER = -2  # in place of the slot of an expert that another call will compute


class Quantized(NamedTuple):
    """How to read a quantized matrix's words."""

    inputs: int
    quantization: Quantization


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, in the layout of the kernel set that packed it."""

    data: Tensor
    outputs: int  # of each head
    inputs: int
    bias: Tensor | None
    heads: int = 1
    quantization: Quantization | None = None
    parts: tuple["Matrix", ...] = ()  # if it is made of matrices in different forms; only `linear` takes such a one
    # If given, column c multiplies a row's element order[c]. It keeps the columns that share a scale side by side.
    order: Tensor | None = None

    @classmethod
    def stack(cls, parts: Sequence["Matrix"]) -> "Matrix":
        """The matrix whose outputs are those of the parts, one after the other. Each has one head."""
        if len(parts) == 1:
            return parts[0]
        return cls(parts[0].data, sum(part.outputs for part in parts), parts[0].inputs, None, parts=tuple(parts))

    @classmethod
    def of(cls, data: Tensor, weight: Tensor, bias: Tensor | None, heads: int, quantized: Quantized | None) -> "Matrix":
        inputs, quantization = quantized or (weight.shape[1], None)
        bias = None if bias is None else bias.to(data.device, torch.float32)
        return cls(data, len(weight) // heads, inputs, bias, heads, quantization)


@dataclass(frozen=True)
class ExpertTable:
    """Where one layer's experts lie."""

    blobs: Tensor  # [slots, expert_bytes] uint8
    slots: Tensor  # [E]
    format: ExpertFormat


@dataclass(frozen=True)
class DeviceCall:
    """A call on experts whose size and layer only the device knows. Its tensors are as large as any call's."""

    words: Tensor  # int64: the numbers of tokens and of pairs, and the addresses of an `ExpertTable`'s two tensors
    experts: int
    format: ExpertFormat


class StateSlots(NamedTuple):
    """For each token, the slots of a layer's recurrent states that hold its sequence's state before and after it.

    A kernel must store the state after a sequence's last token in the call, and after any token whose `after` no
    other token names. It may leave anything in the other `after` slots, and never writes elsewhere.
    """

    before: Tensor  # [T], or negative at a sequence's first position
    after: Tensor  # [T]
    # [T]: 0 for a real token. Padding changes no state, and gets the result of the token so many places before it.
    padding: Tensor


@dataclass(frozen=True)
class Paging:
    """Where a step's tokens stand in their sequences and in the KV cache."""

    positions: Tensor  # [T]
    slots: Tensor  # [T], block * BLOCK_TOKENS + position % BLOCK_TOKENS
    starts: Tensor  # [S + 1], each sequence's first token in the step
    sequence_ids: Tensor  # [S], each sequence's row in `tables`
    tables: Tensor  # [any, most blocks], with a sequence's blocks in order in each row. It may be a view.
    states: StateSlots | None = None  # if the model has recurrent layers
    derived: dict[object, Any] = field(default_factory=dict)  # what kernels work out once, for all of a pass's layers


class Kernels(Protocol):
    """A kernel set. One thread at a time may call it. Weights are packed from the host; all else is on `device`."""

    name: str
    dtype: torch.dtype
    device: torch.device
    rounds_to_fp8: bool  # whether rows become FP8 rows, as `quantized.to_fp8` has them, before they meet an FP8 matrix

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, heads: int = 1, quantized: Quantized | None = None
    ) -> Matrix:
        """Lay out an [outputs, inputs] matrix for `linear`, `gate` and `lookup`. `lookup` takes no quantized matrix,
        and only `linear` takes a stack with a matrix for each head.
        """

    def expert_bytes(self, form: ExpertFormat) -> int:
        """The size of a packed expert."""

    def pack_expert(self, form: ExpertFormat, parts: Sequence[Tensor], blob: Tensor) -> None:
        """Lay out an expert in `blob`, which may be on the host. Its parts are [I, W], [I, W] and [W, I], or their
        quantized forms, then any order, and then any biases as one tensor. An expert without a gate lacks the first.

        Any thread may call this at any time.
        """

    def block_shape(self, heads: Heads) -> tuple[int, ...]:
        """The shape of one block of one layer's KV cache. A new cache must be zeroed.

        Both kinds of attention also take an int8 cache, which is [blocks, bytes] as `int8_cache` describes it.
        """

    def lookup(self, matrix: Matrix, ids: Tensor) -> Tensor:
        """The matrix's rows `ids`, as float32."""

    def new_rows(self, count: int, width: int) -> Tensor:
        """Room for a result, which a recorded call may write to."""

    def linear(self, rows: Tensor, matrix: Matrix, rounded: bool = False) -> Tensor:
        """rows @ matrix.T + bias, as float32 or `rounded` to rows. Each head has its own part of both."""

    def add_norm(self, residual: Tensor, delta: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
        """Add delta * scale to `residual` in place, and return its RMS norm as rows."""

    def norm_heads(self, qkv: Tensor, heads: Heads, weights: Sequence[Tensor], eps: float, clip: float) -> None:
        """Apply RMS norms in place to the queries, the keys and the values, as far as there are `weights`. Each norm
        covers as many elements as its weight has. Then clamp all of `qkv` to ±`clip`, unless that is 0.
        """

    def rope(self, qkv: Tensor, heads: Heads, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        """Rotate queries and keys, put keys and values in the cache, and return the queries as rows.

        `qkv` is [T, (H + 2G) * D]. `rotations[position]` is R / 2 cosines, then R / 2 sines.
        """

    def attend(
        self, queries: Tensor, heads: Heads, scale: float, paging: Paging, cache: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """Causal attention of each token over its sequence's cache, as [T, H * D] rows. A head's sink is the score of
        one more key, whose value is 0. Blocks wholly behind the window of a sequence's first token may hold anything.
        """

    def some_heads(self, paging: Paging, cache: Tensor, part: int, parts: int) -> tuple[Paging, Tensor]:
        """What `attend` takes to use only one of several equal parts of the KV heads. The cache cannot be int8."""

    def rope_latent(
        self,
        queries: Tensor,
        latents: Tensor,
        norm: Tensor,
        eps: float,
        rotations: Tensor,
        paging: Paging,
        cache: Tensor,
    ) -> Tensor:
        """Put the [T, L + R] `latents` in the cache, the first part normalized and the second rotated. Return the
        [T, H * R] `queries` as rotated rows. The cache is [blocks, BLOCK_TOKENS, L + R] for every kernel set.
        """

    def attend_latent(self, absorbed: Tensor, rotated: Tensor, scale: float, paging: Paging, cache: Tensor) -> Tensor:
        """As `attend`, for queries in two parts: [T, H, L] and [T, H, R]. Every head's key is the cached row, and its
        value that row's first part. Returns [T, H * L] rows.
        """

    def gate(self, rows: Tensor, matrix: Matrix, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each row's experts, best first, and their weights: two [T, K] tensors."""

    def store_ids(self, table: Tensor, slots: Tensor, ids: Tensor) -> None:
        """table[slots] = ids, for [T, K] ids. Tokens with one slot have the same ids."""

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable, out: Tensor) -> int:
        """Write the expert's output to `out` for each of the [T, K] `ids` that is not negative.

        `out` has a row for each, in the order of `ids`. A token names no expert twice. The rows of an expert whose
        slot is LATER are left as they are. An ABSENT one raises ValueError. Returns the number of experts that it
        read. A GPU's kernels never make the host wait, so they give NaNs for an ABSENT one, and return 0.

        If it `rounds_to_fp8` and the experts are FP8, `rows` may be FP8 rows already.
        """

    def combine(self, outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        """For each token, the sum over k, first to last, of outputs[order[t, k]] * weights[t, k]."""

    def extension(self, definition: type[SomeExtension]) -> SomeExtension:
        """This kernel set's version of some further operations."""

    def rest(self) -> None:
        """Give the cores up at once: the caller is about to wait for another process."""


@runtime_checkable
class NativeKernels(Protocol):
    """A kernel set in C++. The mailboxes can call it, and record their own calls along with its."""

    native: Any

    def split(
        self, rows: Tensor, ids: Tensor, peer_of: Tensor, targets: Tensor, alignment: int
    ) -> tuple[Tensor, Tensor]:
        """A faster `exchange.splitting.split_in_python`, which defines the result. Each peer's request goes to its
        address in `targets`. Returns their counts, and the order.
        """


@runtime_checkable
class DeviceKernels(Kernels, Protocol):
    """A kernel set in Triton. The exchange's own Triton kernels can run between its calls, with no wait on the host."""

    def to_fp8(self, rows: Tensor, quantization: Quantization) -> Tensor:
        """As `quantized.to_fp8`."""

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable | DeviceCall, out: Tensor) -> int: ...


@runtime_checkable
class Capture(Protocol):
    """Records the kernel calls between `begin` and `end`, without running them. Recordings share the memory of their
    results, so all those of one step must be replayed, in order, before another step's.
    """

    def begin(self) -> None: ...

    def end(self) -> Callable[[], object]:
        """Returns the function that runs the calls since `begin`, on the very same tensors."""
