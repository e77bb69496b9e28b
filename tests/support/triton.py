"""The Triton kernels for tests: on the GPU if there is one, and under Triton's interpreter if not."""

import dataclasses

import torch

from bench.harness.device import DEVICE, ON_GPU
from moesaic.workers.kernel_choice import load_gpu_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Quantization, Routing
from moesaic.workers.kernels.interface import Quantized

HALF = torch.bfloat16


def triton_kernels(dtype, activations="model"):
    if ON_GPU:
        return load_gpu_kernels(dtype, activations)
    from moesaic.workers.kernels.gpu.kernels import TritonKernels
    from moesaic.workers.kernels.gpu.tiles import Gpu, TileTable
    from tests.support.interpreter import teach_interpreter

    teach_interpreter()
    tiles = TileTable(Gpu(227 << 10, processors=2))
    return TritonKernels("triton_interpreted", dtype, DEVICE, tiles, rounds_to_fp8=activations == "fp8")


class FromHost:
    """Lets a test written on host tensors call kernels on any device."""

    def __init__(self, kernels):
        self._kernels = kernels
        self.dtype = kernels.dtype
        self.rounds_to_fp8 = kernels.rounds_to_fp8

    def __getattr__(self, name):
        def call(*arguments):
            moved = []
            result = getattr(self._kernels, name)(*(_move(value, self._kernels.device, moved) for value in arguments))
            for original, copy in moved:  # some operations work in place
                original.copy_(copy)
            return _move(result, "cpu", [])

        return call


def _move(value, device, moved):
    if isinstance(value, torch.Tensor):
        moved.append((value, value.to(device, copy=True)))
        return moved[-1][1]
    if isinstance(value, ExpertFormat | Routing | Quantized | Quantization):
        return value
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: _move(field, device, moved) for name, field in vars(value).items()})
    return tuple(_move(item, device, moved) for item in value) if isinstance(value, tuple) else value
