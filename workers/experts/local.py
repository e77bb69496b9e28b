"""The seam for experts that live in the attention worker's own process."""

import torch
from torch import Tensor

from moesaic.workers.exchange.seam import Handle, Waits
from moesaic.workers.experts.store import ExpertStore
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.families import Model


class LocalExperts:
    is_local = True

    def __init__(self, model: Model, kernels: Kernels, max_rows: int) -> None:
        spec = model.spec
        self.waits = Waits()
        self._kernels = kernels
        self._store = ExpertStore(model, kernels, [(i, e) for i in range(spec.layers) for e in range(spec.experts)])
        self._outputs = allocate((max_rows * spec.top_k, spec.width), kernels.dtype, kernels.device)
        self._order = torch.arange(max_rows * spec.top_k, dtype=torch.int32, device=kernels.device).view(max_rows, -1)

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        """There is nothing to overlap with, so the handle is the finished result."""
        if rows.shape[0] > self._order.shape[0]:
            raise ValueError(f"{len(rows)} rows came for buffers of {len(self._order)}")
        self._store.run(layer, rows, expert_ids, self._outputs[: expert_ids.numel()])
        return self._kernels.combine(self._outputs, self._order[: rows.shape[0]], weights)

    def combine(self, handle: Tensor) -> Tensor:
        return handle

    def close(self) -> None:
        pass
