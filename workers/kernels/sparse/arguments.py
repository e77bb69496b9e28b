"""How sparse attention's operations are told of a head and of a cache. Specs import this, so it needs no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Paging


class HeadRule(NamedTuple):
    """How a head is normalized and then rotated."""

    dim: int  # a multiple of 16, up to 512
    rotations: Tensor  # as `Kernels.rope` takes them
    first_rotated: int
    interleaved: bool  # whether neighbouring elements rotate together, and not those half a rotary part apart
    backwards: bool = False
    eps: float = 0.0  # 0 for no norm
    weight: Tensor | None = None
    bias: Tensor | None = None  # with one it is a layer norm, and without one an RMS norm


class Entries(NamedTuple):
    """A cache, and which of its sequence's entries a token sees: those whose last token is not after it."""

    paging: Paging
    memory: Tensor
    tokens_per_entry: int = 1
    window: int = 0  # if given, it sees only so many of the latest
