"""Opening the store for a worker's experts: all in memory if its budget allows that, and in tiers if not."""

from collections import Counter
from collections.abc import Sequence

import torch

from moesaic.protos.contracts.settings import WorkerSettings
from moesaic.workers.experts.store.eviction import ExpertKey
from moesaic.workers.experts.store.loader import MAX_READERS, count_readers
from moesaic.workers.experts.store.resident import ResidentExperts
from moesaic.workers.experts.store.tier import Budget, slots_by_layer
from moesaic.workers.experts.store.tiered import TieredExperts
from moesaic.workers.footprint import GPU_WORKING_BYTES, hbm_budget
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import Model

# A store's `run` writes one output row for each id that is not negative, and returns how many experts it used. It reads
# those that it lacks from the checkpoint. While it runs, one other thread may call `hold`, and any may call `measure`.
ExpertStore = ResidentExperts | TieredExperts


def budgets_on(
    device: torch.device, settings: WorkerSettings, attention_bytes: int = 0, awaits_links: bool = False
) -> list[Budget]:
    """A budget for each tier in memory, the fastest first. Colocated experts leave `attention_bytes` free."""
    dram = Budget("dram", CPU, settings.dram_bytes, disk_cache=settings.disk_cache)
    if device.type != "cuda":
        return [dram]
    return [Budget("hbm", device, settings.hbm_bytes, GPU_WORKING_BYTES + attention_bytes, awaits_links), dram]


def open_store(
    model: Model, kernels: Kernels, held: Sequence[ExpertKey], budgets: Sequence[Budget] = ()
) -> ExpertStore:
    """Reads only the experts in `held`. With no budgets, it holds them all."""
    first, *lower = budgets or [Budget("all", CPU, None)]
    resident = ResidentExperts(model, kernels, first)
    all_bytes = sum(resident.expert_sizes[layer] for layer, _ in held)
    first = resident.budget = resolve_budget(first, all_bytes)
    if first.holds(all_bytes):
        resident.hold(held, MAX_READERS)
        return resident
    return into_tiers(resident, held, [first, *lower], preload=True)


def into_tiers(
    resident: ResidentExperts, held: Sequence[ExpertKey], budgets: Sequence[Budget], preload: bool
) -> TieredExperts:
    """Open tiers that take over the experts in `resident`, as far as they fit. It may serve until their first call.

    If a layer would get too few slots of its own, `resident` is emptied instead, and all layers share the slots. They
    also share them in a CPU worker that holds nothing yet.
    """
    first, *lower = budgets
    assert first.size_bytes is not None
    reserved_bytes = 0 if lower else count_readers(first.size_bytes, resident.reader_bytes) * resident.reader_bytes
    sizes = resident.expert_sizes
    counts = Counter(layer for layer, _ in held)
    slots = slots_by_layer(first.size_bytes - reserved_bytes, [counts[layer] for layer in range(len(sizes))], sizes)
    if slots and (lower or resident.taken_bytes):
        memories = resident.resize(slots, set(held))
        return TieredExperts(resident.model, resident.kernels, held, budgets, memories, preload)
    resident.resize([0] * len(sizes), ())
    return TieredExperts(resident.model, resident.kernels, held, budgets, (), preload)


def resolve_budget(budget: Budget, all_bytes: int, taken_bytes: int = 0) -> Budget:
    """Give a GPU's automatic budget its size, by measuring the free memory. The experts have `taken_bytes` now."""
    if budget.size_bytes is not None or budget.device.type != "cuda":
        return budget
    torch.cuda.empty_cache()  # the driver counts torch's spare memory as used
    free_bytes = max(torch.cuda.mem_get_info(budget.device)[0] + taken_bytes - budget.keep_free_bytes, 0)
    return budget._replace(size_bytes=hbm_budget(all_bytes, free_bytes, taken_bytes, budget.awaits_links))
