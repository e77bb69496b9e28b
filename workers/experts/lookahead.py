"""Guessing the next layer's experts, by giving its gate this layer's rows. A guess changes no result."""

import torch
from torch import Tensor

from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.families import Model
from moesaic.workers.models.tensors import read_tensor

_LEAST_NORM = 0.05  # of a norm's mean weight: where a row has been scaled below that, it says little


class Lookahead:
    def __init__(self, model: Model, kernels: Kernels) -> None:
        self._kernels, self._top_k = kernels, model.spec.top_k
        self._gates = []
        layers = model.weights.layers
        norms = [read_tensor(layer.expert_norm, torch.float32) for layer in layers]
        for layer, before, norm in zip(layers[1:], norms, norms[1:], strict=False):
            # Rows come through the earlier layer's norm, so its weights are swapped for this one's.
            swap = norm * before / (before.square() + (_LEAST_NORM * before.abs().mean()).square() + 1e-30)
            gate = read_tensor(layer.gate.weights[0], torch.float32) * swap
            self._gates.append(kernels.pack(gate.to(kernels.dtype)))

    def guess(self, layer: int, rows: Tensor) -> Tensor | None:
        """The [T, K] experts of the layer after `layer`, if there is one."""
        return self._kernels.gate(rows, self._gates[layer], self._top_k)[0] if layer < len(self._gates) else None
