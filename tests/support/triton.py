"""The Triton kernels for tests: on the GPU if there is one, and under Triton's interpreter if not."""

import dataclasses

import torch

from bench.harness.device import DEVICE, ON_GPU
from moesaic.workers.kernel_choice import load_gpu_kernels
from moesaic.workers.kernels.formats import ExpertFormat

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

    def __init__(self, kernels, operations=None):
        self._kernels = kernels
        self._operations = operations or kernels
        self.name = kernels.name
        self.dtype = kernels.dtype
        self.rounds_to_fp8 = kernels.rounds_to_fp8

    def extension(self, definition):
        return FromHost(self._kernels, self._kernels.extension(definition))

    def __getattr__(self, name):
        def call(*arguments):
            moved = []
            result = getattr(self._operations, name)(*(_move(own, self._kernels.device, moved) for own in arguments))
            for original, copy in moved:  # some operations work in place
                original.copy_(copy)
            return _move(result, "cpu", [])

        return call


def _move(value, device, moved):
    if isinstance(value, torch.Tensor):
        moved.append((value, value.to(device, copy=True)))
        return moved[-1][1]
    if isinstance(value, ExpertFormat):
        return value
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: _move(field, device, moved) for name, field in vars(value).items()})
    if hasattr(value, "_make"):
        return value._make(_move(item, device, moved) for item in value)
    return tuple(_move(item, device, moved) for item in value) if isinstance(value, tuple) else value
