"""A tier: a hard budget, spent once on fixed slots."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.errors import ConfigError
from moesaic.workers.experts.residency import Scores, Slots
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import allocate, pin


class Budget(NamedTuple):
    name: str  # "hbm" or "dram"
    device: torch.device
    size_bytes: int | None  # None for whatever the experts take, or on a GPU for what it can spare
    keep_free_bytes: int = 0  # of that GPU


class Pool(NamedTuple):
    blobs: Tensor  # [slots, expert_bytes]
    slots: Slots


class Tier:
    """Layers that are left unquantized need larger slots, so each format has a pool, with its share of the budget."""

    def __init__(
        self, budget: Budget, reserved_bytes: int, counts: Mapping[ExpertFormat, int], kernels: Kernels, scores: Scores
    ) -> None:
        """`counts` gives the worker's experts in each format. `reserved_bytes` of the budget are spent elsewhere."""
        sizes = {form: kernels.expert_bytes(form) for form in counts}
        all_bytes, least_bytes = (
            sum(sizes[form] * counts[form] for form in counts),
            sum(sizes.values()) + reserved_bytes,
        )
        size_bytes = all_bytes + least_bytes if budget.size_bytes is None else budget.size_bytes
        if size_bytes < least_bytes:
            raise ConfigError(
                f"experts.{budget.name} is {size_bytes:,} bytes, and running one expert at a time takes {least_bytes:,}"
            )
        self.name, self.scores = budget.name, scores
        self.status = TierStatus(budget_bytes=size_bytes)
        self.pools: dict[ExpertFormat, Pool] = {}
        for form, count in counts.items():
            slots = min(1 + (size_bytes - least_bytes) * count // all_bytes, max(count, 1))
            blobs = allocate((slots, sizes[form]), torch.uint8, budget.device)
            feeds_gpu = kernels.device.type == "cuda" and budget.device != kernels.device
            self.pools[form] = Pool(pin(blobs) if feeds_gpu else blobs, Slots(slots, scores))

    def measure(self) -> TierStatus:
        status = TierStatus(resident_bytes=sum(len(slots) * blobs.shape[1] for blobs, slots in self.pools.values()))
        status.MergeFrom(self.status)
        return status
