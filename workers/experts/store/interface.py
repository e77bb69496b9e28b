"""A worker's experts: all in memory if its budget allows, and in tiers if not."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.contracts.settings import HBM_SHARE, WorkerSettings, hbm_budget
from moesaic.workers.experts.store.eviction import Key
from moesaic.workers.experts.store.loader import MOST_READERS, count_readers, reader_bytes
from moesaic.workers.experts.store.resident import ResidentExperts
from moesaic.workers.experts.store.tier import Budget, slots_by_layer
from moesaic.workers.experts.store.tiered import TieredExperts
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import Model

_GPU_WORKING_BYTES = 3 << 30  # for a step's buffers, graphs and links
_LEAST_KV_CACHE_BYTES = 2 << 30  # beside colocated experts, unless the user gives its size
_WORTH_A_RESIZE = 1.05  # times the size of a GPU's tier; its free memory varies a little all the time


class ExpertStore(Protocol):
    is_resident: bool  # then `run` is one kernel call, which a recording can hold

    @property
    def taken_bytes(self) -> int:
        """Of the memory that kernels compute in, with empty slots."""

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        """One output row for each id that is not negative, as in `Kernels.experts`. An expert that the store does
        not hold is read from the checkpoint.
        """

    def hold(self, keys: Collection[Key]) -> None:
        """Hold these from now on. One other thread may call this while calls run."""

    def measure(self) -> dict[str, TierStatus]:
        """Any thread may call this."""

    def forget_calls(self) -> None:
        """Those so far were a warm-up, and say nothing of what is popular."""

    def close(self) -> None: ...


def budgets_on(
    device: torch.device, settings: WorkerSettings, kv_cache_bytes: int | None = None, awaits_links: bool = False
) -> list[Budget]:
    """`kv_cache_bytes` is None in an expert worker, and 0 for a cache that takes what the experts leave."""
    dram = Budget("dram", CPU, settings.dram_bytes)
    if device.type != "cuda":
        return [dram]
    keep_free_bytes = _GPU_WORKING_BYTES + (0 if kv_cache_bytes is None else kv_cache_bytes or _LEAST_KV_CACHE_BYTES)
    return [Budget("hbm", device, settings.hbm_bytes, keep_free_bytes, awaits_links), dram]


def open_store(model: Model, kernels: Kernels, held: Sequence[Key], budgets: Sequence[Budget] = ()) -> ExpertStore:
    """Reads only the experts in `held`. With no budgets, it holds them all."""
    first, *lower = budgets or [Budget("all", CPU, None)]
    all_bytes = bytes_of(model, kernels, held)
    first = settle_budget(first, all_bytes)
    resident = ResidentExperts(model, kernels, first)
    if first.size_bytes is None or first.size_bytes >= all_bytes:
        resident.load(held, MOST_READERS)
        return resident
    return into_tiers(resident, model, kernels, held, [first, *lower], preload=True)


def into_tiers(
    resident: ResidentExperts,
    model: Model,
    kernels: Kernels,
    held: Sequence[Key],
    budgets: Sequence[Budget],
    preload: bool,
) -> TieredExperts:
    """Tiers that take over what `resident` holds, as far as it fits. That may serve until their first call.

    With too few slots for each layer it is emptied instead. An empty CPU worker shares its slots among layers too.
    """
    first, *lower = budgets
    assert first.size_bytes is not None
    buffer_bytes = reader_bytes(model)
    reserved_bytes = 0 if lower else count_readers(first.size_bytes, buffer_bytes) * buffer_bytes
    sizes, counts = _expert_sizes(model, kernels), Counter(layer for layer, _ in held)
    slots = slots_by_layer(first.size_bytes - reserved_bytes, [counts[layer] for layer in range(len(sizes))], sizes)
    if slots and (lower or resident.taken_bytes):
        return TieredExperts(model, kernels, held, budgets, resident.resize(slots, set(held)), preload)
    resident.resize([0] * len(sizes), ())
    return TieredExperts(model, kernels, held, budgets, preload=preload)


def bytes_of(model: Model, kernels: Kernels, keys: Collection[Key]) -> int:
    sizes = _expert_sizes(model, kernels)
    return sum(sizes[layer] for layer, _ in keys)


def settle_budget(budget: Budget, all_bytes: int, taken_bytes: int = 0) -> Budget:
    """Gives a GPU's "auto" its size, which never takes from experts the `taken_bytes` that they have and need."""
    if budget.size_bytes is not None or budget.device.type != "cuda":
        return budget
    torch.cuda.empty_cache()  # the driver counts torch's spare memory as used
    free_bytes = max(torch.cuda.mem_get_info(budget.device)[0] + taken_bytes - budget.keep_free_bytes, 0)
    size_bytes = hbm_budget(all_bytes, free_bytes)
    if budget.awaits_links:
        size_bytes = min(size_bytes, int(HBM_SHARE * free_bytes))
    if size_bytes < min(all_bytes, _WORTH_A_RESIZE * taken_bytes):
        size_bytes = min(all_bytes, taken_bytes)
    return budget._replace(size_bytes=size_bytes)


def _expert_sizes(model: Model, kernels: Kernels) -> list[int]:
    return [kernels.expert_bytes(layer.expert_format) for layer in model.weights.moe_layers]
