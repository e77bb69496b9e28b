"""What a worker asks of the store that holds its experts."""

from collections.abc import Collection
from typing import Protocol

from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.workers.experts.store.eviction import ExpertKey


class ExpertStore(Protocol):
    """A worker's experts, either all in memory or in tiers."""

    is_resident: bool  # if so, `run` is a single kernel call, which can be recorded

    @property
    def taken_bytes(self) -> int:
        """How much it has allocated of the memory that kernels compute in, empty slots included."""

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        """Write one output row for each id that is not negative, and return the number of experts that were used.

        An expert that the store does not hold is read from the checkpoint.
        """

    def hold(self, keys: Collection[ExpertKey]) -> None:
        """Hold these experts from now on. One other thread may call this while calls run."""

    def measure(self) -> dict[str, TierStatus]:
        """The status of each tier. Any thread may call this."""

    def forget_calls(self) -> None:
        """Forget the calls so far. They were a warm-up, and say nothing about which experts are popular."""

    def close(self) -> None: ...
