"""The seam for experts that live in the attention worker's own process."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moesaic.workers.experts.store.interface import open_store
from moesaic.workers.experts.store.tier import Budget
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.experts_interface import Handle, Waits
from moesaic.workers.models.model import Model


class _Call(NamedTuple):
    layer: int
    rows: Tensor
    expert_ids: Tensor
    out: Tensor
    weights: Tensor


class LocalExperts:
    can_record = True
    generation = 0

    def __init__(self, model: Model, kernels: Kernels, max_rows: int, budgets: Sequence[Budget] = ()) -> None:
        spec = model.spec
        held = [(layer, expert) for layer in range(spec.moe_layer_count) for expert in range(spec.experts)]
        self.store = open_store(model, kernels, held, budgets)
        self.is_local = self.store.is_resident
        self.waits = Waits()
        self._kernels = kernels
        self._outputs = allocate((max_rows * spec.top_k, spec.width), kernels.dtype, kernels.device)
        self._order = torch.arange(max_rows * spec.top_k, dtype=torch.int32, device=kernels.device).view(max_rows, -1)
        self._load = torch.zeros(spec.moe_layer_count, spec.experts, dtype=torch.int64, device=kernels.device)
        self._counts_load = False

    def counting(self) -> Self:
        """The same experts, for steps that are not recorded. Those stand as a sample of the load."""
        twin = copy.copy(self)
        twin._counts_load = True
        return twin

    def take_load(self) -> list[list[int]]:
        """Each expert's rows since the last call."""
        self._load -= (rows := self._load.clone())
        return rows.tolist()

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        """There is nothing to overlap with, so the handle is the finished result."""
        self.start(call := self.prepare(layer, rows, expert_ids, weights))
        if self._counts_load:
            ids = expert_ids.flatten()
            self._load[layer].index_add_(0, ids, torch.ones_like(ids, dtype=torch.int64))
        return self.gather(call)

    def combine(self, handle: Tensor) -> Tensor:
        return handle

    def prepare(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        if rows.shape[0] > self._order.shape[0]:
            raise ValueError(f"{len(rows)} rows came for buffers of {len(self._order)}")
        return _Call(layer, rows, expert_ids, self._outputs[: expert_ids.numel()], weights)

    def start(self, handle: _Call) -> None:
        self.store.run(handle.layer, handle.rows, handle.expert_ids, handle.out)

    def wait(self, handle: _Call) -> None:
        pass

    def gather(self, handle: _Call) -> Tensor:
        return self._kernels.combine(self._outputs, self._order[: handle.rows.shape[0]], handle.weights)

    def close(self) -> None:
        self.store.close()
