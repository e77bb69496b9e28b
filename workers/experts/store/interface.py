"""Opening the store for a worker's experts: all in memory if its budget allows that, and in tiers if not."""

from collections import Counter
from collections.abc import Collection, Sequence

import torch

from moesaic.protos.contracts.settings import WorkerSettings
from moesaic.workers.experts.store.eviction import ExpertKey
from moesaic.workers.experts.store.expert_store import ExpertStore
from moesaic.workers.experts.store.loader import MAX_READERS, count_readers, reader_bytes
from moesaic.workers.experts.store.resident import ResidentExperts
from moesaic.workers.experts.store.tier import Budget, slots_by_layer
from moesaic.workers.experts.store.tiered import TieredExperts
from moesaic.workers.footprint import hbm_budget, hbm_kept_free
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import Model


def budgets_on(
    device: torch.device, settings: WorkerSettings, kv_cache_bytes: int | None = None, awaits_links: bool = False
) -> list[Budget]:
    """A budget for each tier in memory, the fastest first. `kv_cache_bytes` is as for `hbm_kept_free`."""
    dram = Budget("dram", CPU, settings.dram_bytes)
    if device.type != "cuda":
        return [dram]
    return [Budget("hbm", device, settings.hbm_bytes, hbm_kept_free(kv_cache_bytes), awaits_links), dram]


def open_store(
    model: Model, kernels: Kernels, held: Sequence[ExpertKey], budgets: Sequence[Budget] = ()
) -> ExpertStore:
    """Reads only the experts in `held`. With no budgets, it holds them all."""
    first, *lower = budgets or [Budget("all", CPU, None)]
    all_bytes = bytes_of(model, kernels, held)
    first = resolve_budget(first, all_bytes)
    resident = ResidentExperts(model, kernels, first)
    if first.size_bytes is None or first.size_bytes >= all_bytes:
        resident.load(held, MAX_READERS)
        return resident
    return into_tiers(resident, model, kernels, held, [first, *lower], preload=True)


def into_tiers(
    resident: ResidentExperts,
    model: Model,
    kernels: Kernels,
    held: Sequence[ExpertKey],
    budgets: Sequence[Budget],
    preload: bool,
) -> TieredExperts:
    """Open tiers that take over the experts in `resident`, as far as they fit. It may serve until their first call.

    If a layer would get too few slots of its own, `resident` is emptied instead, and all layers share the slots. They
    also share them in a CPU worker that holds nothing yet.
    """
    first, *lower = budgets
    assert first.size_bytes is not None
    buffer_bytes = reader_bytes(model)
    reserved_bytes = 0 if lower else count_readers(first.size_bytes, buffer_bytes) * buffer_bytes
    sizes = _expert_sizes(model, kernels)
    counts = Counter(layer for layer, _ in held)
    slots = slots_by_layer(first.size_bytes - reserved_bytes, [counts[layer] for layer in range(len(sizes))], sizes)
    if slots and (lower or resident.taken_bytes):
        return TieredExperts(model, kernels, held, budgets, resident.resize(slots, set(held)), preload)
    resident.resize([0] * len(sizes), ())
    return TieredExperts(model, kernels, held, budgets, preload=preload)


def bytes_of(model: Model, kernels: Kernels, keys: Collection[ExpertKey]) -> int:
    sizes = _expert_sizes(model, kernels)
    return sum(sizes[layer] for layer, _ in keys)


def resolve_budget(budget: Budget, all_bytes: int, taken_bytes: int = 0) -> Budget:
    """Give a GPU's automatic budget its size, by measuring the free memory. The experts have `taken_bytes` now."""
    if budget.size_bytes is not None or budget.device.type != "cuda":
        return budget
    torch.cuda.empty_cache()  # the driver counts torch's spare memory as used
    free_bytes = max(torch.cuda.mem_get_info(budget.device)[0] + taken_bytes - budget.keep_free_bytes, 0)
    return budget._replace(size_bytes=hbm_budget(all_bytes, free_bytes, taken_bytes, budget.awaits_links))


def _expert_sizes(model: Model, kernels: Kernels) -> list[int]:
    return [kernels.expert_bytes(layer.expert_format) for layer in model.weights.moe_layers]
