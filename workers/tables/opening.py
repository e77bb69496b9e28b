"""Giving a worker's memory tables their budgets, and opening those of an attention worker."""

import itertools
from collections.abc import Collection

import torch

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.contracts.settings import AttentionSettings, WorkerSettings
from moesaic.workers import footprint
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import Model
from moesaic.workers.models.services.tables_interface import Table
from moesaic.workers.tables.fetched import fetched_tables
from moesaic.workers.tables.store import RowBudget, RowStore
from moesaic.workers.weight_sizes import WeightSizes


def experts_bytes(model: Model, kernels: Kernels, keys: Collection[tuple[int, int]]) -> int:
    """What the experts among a placement's keys take, as the kernels pack them."""
    sizes = [kernels.expert_bytes(layer.expert_format) for layer in model.weights.moe_layers]
    return sum(sizes[layer] for layer, _ in keys if layer < len(sizes))


def row_budgets(
    settings: WorkerSettings, device: torch.device, taken_bytes: int, auto_hbm_bytes: int, is_colocated: bool = False
) -> list[RowBudget]:
    """What is left of each tier's budget beside experts of `taken_bytes`. The fastest tier comes first."""
    is_on_gpu = device.type == "cuda"
    hbm_bytes, dram_bytes = footprint.table_budgets(
        taken_bytes, settings.hbm_bytes if is_on_gpu else None, settings.dram_bytes, auto_hbm_bytes, is_colocated
    )
    dram = RowBudget("dram", CPU, dram_bytes)
    return [RowBudget("hbm", device, hbm_bytes), dram] if is_on_gpu else [dram]


def free_gpu_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()  # the driver counts torch's spare memory as used
    return torch.cuda.mem_get_info(device)[0] - footprint.GPU_WORKING_BYTES


class LocalTables:
    """All of a model's memory tables, in an attention worker that has no expert workers. Open it before the experts."""

    def __init__(self, model: Model, kernels: Kernels, settings: WorkerSettings, attention: AttentionSettings) -> None:
        spec = model.spec
        sizes = WeightSizes.exact(spec, model.weights, settings.dtype)
        experts = list(itertools.product(range(spec.moe_layer_count), range(spec.experts)))
        taken_bytes = experts_bytes(model, kernels, experts)
        dense_bytes = sizes.residency(attention.weights_bytes).taken_bytes + attention.drafting_bytes
        spare_bytes = free_gpu_bytes(kernels.device) - dense_bytes - taken_bytes
        spare_bytes -= footprint.attention_room(spec, attention)
        auto_hbm_bytes = footprint.table_hbm_budget(sizes.all_tables_bytes, spare_bytes, beside_kv_cache=True)
        budgets = row_budgets(settings, kernels.device, taken_bytes, auto_hbm_bytes, is_colocated=True)

        self.tables: dict[str, Table] = {}  # the decoder loads those that are not here whole
        self._store = None
        first = budgets[0]
        size_bytes = sizes.all_tables_bytes
        self._when_whole = {
            first.name: TierStatus(budget_bytes=first.size_bytes or size_bytes, resident_bytes=size_bytes)
        }
        if first.size_bytes is not None and first.size_bytes < size_bytes:
            self._store = RowStore(model.weights.memory_tables, kernels.dtype)
            every = [(index, own) for index, table in enumerate(spec.memory_tables) for own in range(table.sections)]
            self._store.hold(every, budgets)
            self.tables = fetched_tables(spec, kernels, attention.max_batch_tokens, self._store.start)

    def measure(self) -> dict[str, TierStatus]:
        return self._store.measure() if self._store else self._when_whole
