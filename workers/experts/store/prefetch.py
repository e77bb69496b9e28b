"""Guessing the next layer's experts, by giving its gate this layer's rows. A guess changes no result."""

import torch
from torch import Tensor

from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.quantized import dequantize
from moesaic.workers.models.checkpoint.read_tensors import read_tensor
from moesaic.workers.models.layers.loader import Loader
from moesaic.workers.models.model import Model

_MIN_NORM = 0.05  # of a norm's mean weight; an element that was scaled by less has too little precision left


class ExpertPredictor:
    """Copies of the gates, each adapted to the rows of the MoE layer before its own."""

    def __init__(self, model: Model, kernels: Kernels) -> None:
        self._kernels = kernels
        self._routing = model.spec.moe.routing
        self._gates = []
        layers = model.weights.moe_layers
        self._forms = [layer.expert_format.gated for layer in layers]
        stored_norms = [model.weights.layers[index].feed_forward_norm for index in model.spec.routed_layers]
        norms = [read_tensor(norm, torch.float32) for norm in stored_norms]
        for layer, before, norm in zip(layers[1:], norms, norms[1:], strict=False):
            # The rows have gone through the earlier layer's norm, so undo its weights and apply this layer's.
            rescale = norm * before / (before.square() + (_MIN_NORM * before.abs().mean()).square() + 1e-30)
            gate = read_tensor(layer.gate.weights[0], torch.float32) * rescale
            bias = read_tensor(layer.gate.biases[0], torch.float32) if layer.gate.biases else None
            merit_bias = Loader(kernels).vector(layer.merit_bias) if layer.merit_bias else None
            self._gates.append((kernels.pack(gate.to(kernels.dtype), bias), merit_bias))

    def guess(self, layer: int, rows: Tensor) -> Tensor | None:
        """The likely expert ids, as [T, K], in the layer after `layer`. Returns None for the last layer."""
        if layer == len(self._gates):
            return None
        gate, merit_bias = self._gates[layer]
        if (form := self._forms[layer]) and rows.dtype is torch.int32:  # FP8 rows
            rows = dequantize(rows, form.of_fp8_rows, gate.inputs).to(self._kernels.dtype)
        return self._kernels.gate(rows, gate, self._routing, merit_bias)[0]
