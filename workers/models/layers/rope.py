"""Rotary position embeddings (RoPE)."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from moesaic.protos.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Yarn:
    """YaRN's settings, which stretch RoPE to a longer context than the model was first trained on."""

    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    truncates: bool
    amplitude: float  # of the cosines and sines
    latent_scale: float  # of a latent attention's scores


@dataclass(frozen=True)
class FrequencyScaling:
    """What each of RoPE's frequencies is divided by. The RoPE types other than YaRN differ only in that."""

    divisors: tuple[float, ...]
    amplitude: float = 1.0  # of the cosines and sines
    # A server whose whole context is at most `short_positions` uses these instead.
    short_divisors: tuple[float, ...] = ()
    short_positions: int = 0


@dataclass(frozen=True)
class Rope:
    """How queries and keys are rotated by their position."""

    dim: int  # the part of a head that rotates
    theta: float
    yarn: Yarn | None = None
    scaling: FrequencyScaling | None = field(default=None, repr=False)  # `old_popularity_name` hashes the repr

    def check_fits(self, head_dim: int) -> None:
        if self.dim % 2 or not 0 < self.dim <= head_dim:
            raise CheckpointError(f"config.json rotates {self.dim} elements of a head, which is not supported")

    def table(self, positions: int) -> "Tensor":
        """The cosines and sines for every position. They are computed once, so that no batch can change their bits."""
        import torch

        periods = self.theta ** (torch.arange(0, self.dim, 2).float() / self.dim)
        frequencies = 1.0 / periods
        amplitude = 1.0
        if yarn := self.yarn:  # slow elements are stretched, fast ones are not, and a ramp lies between
            low, high = self._ramp(yarn)
            kept = 1 - ((torch.arange(self.dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)
            frequencies = 1.0 / (yarn.factor * periods) * (1 - kept) + frequencies * kept
            amplitude = yarn.amplitude
        if scaling := self.scaling:
            is_short = self.is_short(positions)
            frequencies = frequencies / torch.tensor(scaling.short_divisors if is_short else scaling.divisors)
            amplitude = scaling.amplitude
        angles = (torch.arange(positions).float()[:, None] * frequencies).double()  # float32, as they were in training
        return torch.cat([(angles.cos() * amplitude).float(), (angles.sin() * amplitude).float()], dim=1)

    def is_short(self, positions: int) -> bool:
        """Whether a context of that length gets other frequencies than a longer one would, as with LongRoPE."""
        return self.scaling is not None and positions <= self.scaling.short_positions

    def _ramp(self, yarn: Yarn) -> tuple[float, float]:
        """The elements that turn `beta_fast` and `beta_slow` times in the original context."""
        low, high = (
            self.dim * math.log(yarn.original_positions / (2 * math.pi * turns)) / (2 * math.log(self.theta))
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncates:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, self.dim - 1)


class RotaryPositions(NamedTuple):
    """The positions that RoPE goes by in a model with grids of image tokens (M-RoPE). `Paging.derived` holds them."""

    positions: "Tensor"  # [T]
    by_column: "Tensor | None" = None  # [T, R], for each column of RoPE's table, if the pass has tokens of an image

    def select(self, table: "Tensor") -> "tuple[Tensor, Tensor]":
        """A table of rotations, and each token's row in it. Values are only copied, so text keeps its bits."""
        import torch

        if self.by_column is None:
            return table, self.positions
        counting = torch.arange(len(self.positions), dtype=torch.int32, device=table.device)
        return table.gather(0, self.by_column), counting


NO_ROPE = Rope(2, 1.0, scaling=FrequencyScaling((math.inf,)))  # every angle is 0
