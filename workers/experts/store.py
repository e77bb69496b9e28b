"""A set of experts, packed in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moesaic.workers.kernels.interface import ExpertTable, Kernels
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.families import Model
from moesaic.workers.models.tensors import read_expert


class ExpertStore:
    def __init__(self, model: Model, kernels: Kernels, held: Sequence[tuple[int, int]]) -> None:
        """Loads the (layer, expert) pairs in `held`, and reads no others."""
        spec = model.spec
        self._kernels = kernels
        expert_bytes = kernels.expert_bytes(spec.width, spec.expert_width)
        blobs = allocate((max(len(held), 1), expert_bytes), torch.uint8, kernels.device)
        slots = torch.full((spec.layers, spec.experts), -1, dtype=torch.int32)
        for slot, (layer, expert) in enumerate(held):
            kernels.pack_expert(*read_expert(model.weights.layers[layer].experts[expert], kernels.dtype), blobs[slot])
            slots[layer, expert] = slot
        self._tables = [ExpertTable(blobs, layer_slots, spec.expert_width) for layer_slots in slots.to(kernels.device)]

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        """One output row for each id that is not negative, as in `Kernels.experts`."""
        return self._kernels.experts(rows, expert_ids, self._tables[layer], out)
