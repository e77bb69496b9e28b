"""What the decoder knows of its experts, which is nothing about where they live."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from torch import Tensor

Handle: TypeAlias = Any  # only the implementation that made one looks inside it


@dataclass
class Waits:
    """Running totals over all calls of `combine`."""

    waited_ns: int = 0
    experts_ns: int = 0  # what the slowest peer took, its queue included


class Experts(Protocol):
    is_local: bool  # whether its work is nothing but kernels on the decoder's device, so that one recording can hold it
    waits: Waits

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        """Start a layer's experts on [T, W] rows, with [T, K] ids and weights."""

    def combine(self, handle: Handle) -> Tensor:
        """Wait for the outputs, and return their weighted sum, [T, W] in float32.

        Each output is rounded to the model's dtype, and they are added in routing order. Raises
        `UnavailableError` rather than leave one out.
        """

    def close(self) -> None: ...


@runtime_checkable
class Phases(Protocol):
    """`dispatch` is `prepare` and `start`; `combine` is `wait` and `gather`.

    If `can_record`, then `prepare` and `gather` call nothing but kernels, so a recording can hold them. Each replay
    then starts and waits for the same handle, for as long as `generation` stays the same.
    """

    can_record: bool
    generation: int

    def prepare(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle: ...

    def start(self, handle: Handle) -> None: ...

    def wait(self, handle: Handle) -> None: ...

    def gather(self, handle: Handle) -> Tensor: ...
