"""A worker's experts: all in memory if its budget allows, and in tiers if not."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.settings import WorkerSettings, expert_budget
from moesaic.workers.experts.loader import MOST_READERS, Loader
from moesaic.workers.experts.residency import Key
from moesaic.workers.experts.tiered import TieredExperts
from moesaic.workers.experts.tiers import Budget
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import ABSENT, ExpertTable, Kernels
from moesaic.workers.kernels.memory import CPU, allocate
from moesaic.workers.models.families import Model
from moesaic.workers.models.shards import buffer_bytes

_GPU_WORKING_BYTES = 3 << 30  # for a step's buffers, graphs and links


class ExpertStore(Protocol):
    is_resident: bool  # then `run` is one kernel call, which a recording can hold

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        """One output row for each id that is not negative, as in `Kernels.experts`."""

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
    layers, (first, *lower) = model.weights.layers, budgets or [Budget("all", CPU, None)]
    all_bytes = sum(kernels.expert_bytes(layers[layer].expert_format) for layer, _ in held)
    if first.size_bytes is None and first.device.type == "cuda":
        free_bytes = max(torch.cuda.mem_get_info(first.device)[0] - first.keep_free_bytes, 0)
        first = first._replace(size_bytes=expert_budget(all_bytes, free_bytes))
    one_bytes = max(buffer_bytes(expert.extents) for layer in layers for expert in layer.experts)
    if first.size_bytes is None or first.size_bytes >= all_bytes:
        return ResidentExperts(model, kernels, held, first, one_bytes)
    return TieredExperts(model, kernels, held, [first, *lower], one_bytes)


class ResidentExperts:
    is_resident = True

    def __init__(self, model: Model, kernels: Kernels, held: Sequence[Key], budget: Budget, buffer_bytes: int) -> None:
        layers, by_format = model.weights.layers, defaultdict[ExpertFormat, list[Key]](list)
        for key in held:
            by_format[layers[key[0]].expert_format].append(key)
        blobs = {
            form: allocate((max(len(by_format[form]), 1), kernels.expert_bytes(form)), torch.uint8, kernels.device)
            for form in {layer.expert_format for layer in layers}
        }
        slots, loads = torch.full((len(layers), model.spec.experts), ABSENT, dtype=torch.int32), []
        # Through the page cache, which makes the next start quick.
        with contextlib.closing(Loader(kernels, MOST_READERS, buffer_bytes, direct=False)) as loader:
            for form, keys in by_format.items():
                for slot, (layer, expert) in enumerate(keys):
                    loads.append(loader.submit(layers[layer].experts[expert], [blobs[form][slot]]))
                    slots[layer, expert] = slot
            for load in loads:
                load.result()
        self._kernels = kernels
        self._tables = [
            ExpertTable(blobs[layer.expert_format], own, layer.expert_format)
            for layer, own in zip(layers, slots.to(kernels.device), strict=True)
        ]
        size_bytes = sum(len(keys) * blobs[form].shape[1] for form, keys in by_format.items())
        self._tiers = {budget.name: TierStatus(budget_bytes=budget.size_bytes or size_bytes, resident_bytes=size_bytes)}

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        return self._kernels.experts(rows, expert_ids, self._tables[layer], out)

    def measure(self) -> dict[str, TierStatus]:
        return self._tiers

    def forget_calls(self) -> None:
        pass

    def close(self) -> None:
        pass
