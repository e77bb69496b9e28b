"""A worker's experts: all in memory if its budget allows, and in tiers if not."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.settings import WorkerSettings, expert_budget
from moesaic.workers.experts.residency import Key
from moesaic.workers.experts.resident import ResidentExperts
from moesaic.workers.experts.tiered import TieredExperts
from moesaic.workers.experts.tiers import Budget
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import Model

_GPU_WORKING_BYTES = 3 << 30  # for a step's buffers, graphs and links


class ExpertStore(Protocol):
    is_resident: bool  # then `run` is one kernel call, which a recording can hold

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


def budgets_on(device: torch.device, settings: WorkerSettings, kv_cache_bytes: int = 0) -> list[Budget]:
    dram, keep_free_bytes = Budget("dram", CPU, settings.dram_bytes), _GPU_WORKING_BYTES + kv_cache_bytes
    return [dram] if device.type != "cuda" else [Budget("hbm", device, settings.hbm_bytes, keep_free_bytes), dram]


def open_store(model: Model, kernels: Kernels, held: Sequence[Key], budgets: Sequence[Budget] = ()) -> ExpertStore:
    """Reads only the experts in `held`. With no budgets, it holds them all."""
    first, *lower = budgets or [Budget("all", CPU, None)]
    all_bytes = bytes_of(model, kernels, held)
    first = settle_budget(first, all_bytes)
    if first.size_bytes is None or first.size_bytes >= all_bytes:
        return ResidentExperts(model, kernels, held, first)
    return TieredExperts(model, kernels, held, [first, *lower])


def bytes_of(model: Model, kernels: Kernels, keys: Collection[Key]) -> int:
    sizes = [kernels.expert_bytes(layer.expert_format) for layer in model.weights.layers]
    return sum(sizes[layer] for layer, _ in keys)


def settle_budget(budget: Budget, all_bytes: int, held_bytes: int = 0) -> Budget:
    """Gives a GPU's "auto" its size. `held_bytes` are experts that are there already."""
    if budget.size_bytes is not None or budget.device.type != "cuda":
        return budget
    free_bytes = max(torch.cuda.mem_get_info(budget.device)[0] + held_bytes - budget.keep_free_bytes, 0)
    return budget._replace(size_bytes=expert_budget(all_bytes, free_bytes))
