"""Choosing a kernel set for this machine."""

import torch

from moesaic.protos.errors import ConfigError
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.reference import ReferenceKernels

try:
    from moesaic.workers.kernels._native import instruction_sets
    from moesaic.workers.kernels.cpu import CpuKernels
except ModuleNotFoundError:  # installed without a compiler
    _INSTRUCTION_SETS = {}
else:
    _INSTRUCTION_SETS = instruction_sets()


def available_kernels() -> list[str]:
    """The kernel sets that run here, fastest first."""
    return [*_INSTRUCTION_SETS, ReferenceKernels.name]


def load_kernels(name: str, dtype: torch.dtype, threads: int) -> Kernels:
    """The kernel set of that name, or the fastest one for "auto". Sets torch's thread count to suit it."""
    available = available_kernels()
    if name == "auto":
        name = available[0]
    if name not in available:
        raise ConfigError(f"kernels: '{name}' does not run on this machine, which has {', '.join(available)}")
    if name == ReferenceKernels.name:
        torch.set_num_threads(threads)
        return ReferenceKernels(dtype)
    # torch's own threads would spin on the cores that the kernels need.
    torch.set_num_threads(1)
    return CpuKernels(name, _INSTRUCTION_SETS[name], dtype, threads)
