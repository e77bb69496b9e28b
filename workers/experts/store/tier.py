"""A tier: a hard budget, spent once on fixed slots."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.errors import ConfigError
from moesaic.workers.experts.store.eviction import Scores, Slots
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import allocate, pin

_LEAST_LAYER_SLOTS = 8  # with fewer, the experts that pass through would leave no room for the popular ones


class Budget(NamedTuple):
    name: str  # "hbm" or "dram"
    device: torch.device
    size_bytes: int | None  # None for whatever the experts take, or on a GPU for what it can spare
    keep_free_bytes: int = 0  # of that GPU
    awaits_links: bool = False  # whose memory it must spare too


class LayerMemory(NamedTuple):
    """Slots that belong to one layer. One store hands them to the next, so that no expert is read again."""

    blobs: Tensor  # [slots, expert_bytes]
    slots: dict[int, int]  # by expert, the most popular first. The others are empty.


class Pool(NamedTuple):
    blobs: Tensor  # [slots, expert_bytes]
    slots: Slots


def slots_by_layer(size_bytes: int, counts: Sequence[int], sizes: Sequence[int]) -> list[int] | None:
    """Deals a budget out to layers with `counts` experts of `sizes` bytes. None if some layer would get too few."""
    all_bytes = sum(count * size for count, size in zip(counts, sizes, strict=True))
    slots = [count * size_bytes // all_bytes for count in counts]
    left_bytes = size_bytes - sum(count * size for count, size in zip(slots, sizes, strict=True))
    for layer, size in enumerate(sizes):
        if size <= left_bytes:
            slots[layer] += 1
            left_bytes -= size
    return slots if min(slots) >= _LEAST_LAYER_SLOTS else None


class Tier:
    def __init__(self, name: str, size_bytes: int, pools: Sequence[Pool], scores: Scores) -> None:
        """`pools` has an entry for each layer, and layers may share one."""
        self.name, self.pools, self.scores = name, pools, scores
        self.status = TierStatus(budget_bytes=size_bytes)

    @classmethod
    def by_layer(cls, budget: Budget, memories: Sequence[LayerMemory], scores: Scores) -> Self:
        """Each layer has a pool of its own, so the tier can later change its size one layer at a time."""
        pools = [Pool(blobs, Slots(len(blobs), scores)) for blobs, _ in memories]
        for layer, memory in enumerate(memories):
            for expert, slot in memory.slots.items():
                pools[layer].slots.adopt((layer, expert), slot)
        return cls(budget.name, budget.size_bytes or 0, pools, scores)

    @classmethod
    def by_format(
        cls,
        budget: Budget,
        reserved_bytes: int,
        formats: Sequence[ExpertFormat],
        counts: Mapping[ExpertFormat, int],
        kernels: Kernels,
        scores: Scores,
    ) -> Self:
        """Layers share their slots, which makes the most of few. Unquantized layers need larger ones, so each of the
        layers' `formats` has a pool. `counts` gives the experts in each. `reserved_bytes` are spent elsewhere.
        """
        sizes = {form: kernels.expert_bytes(form) for form in counts}
        all_bytes = sum(sizes[form] * counts[form] for form in counts)
        least_bytes = sum(sizes.values()) + reserved_bytes
        size_bytes = all_bytes + least_bytes if budget.size_bytes is None else budget.size_bytes
        if size_bytes < least_bytes:
            raise ConfigError(
                f"experts.{budget.name} is {size_bytes:,} bytes, and running one expert at a time takes {least_bytes:,}"
            )
        pools = {}
        for form, count in counts.items():
            slots = min(1 + (size_bytes - least_bytes) * count // all_bytes, max(count, 1))
            blobs = allocate((slots, sizes[form]), torch.uint8, budget.device)
            feeds_gpu = kernels.device.type == "cuda" and budget.device != kernels.device
            pools[form] = Pool(pin(blobs) if feeds_gpu else blobs, Slots(slots, scores))
        return cls(budget.name, size_bytes, [pools[form] for form in formats], scores)

    def measure(self) -> TierStatus:
        slot_bytes = {slots: blobs.shape[1] for blobs, slots in self.pools}
        status = TierStatus(resident_bytes=sum(len(slots) * size for slots, size in slot_bytes.items()))
        status.MergeFrom(self.status)
        return status
