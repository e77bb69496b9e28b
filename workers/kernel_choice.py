"""Choosing a kernel set for this machine."""

import os
import shutil
from typing import Any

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
    """The kernel sets that run on this processor, fastest first."""
    return [*_INSTRUCTION_SETS, ReferenceKernels.name]


def load_kernels(name: str, dtype: torch.dtype, threads: int) -> Kernels:
    """The kernel set of that name, or the fastest one for "auto". Leaves torch with one thread."""
    available = available_kernels()
    if name == "auto":
        name = available[0]
    if name not in available:
        raise ConfigError(f"kernels: '{name}' does not run on this machine, which has {', '.join(available)}")
    # More threads would change the order of torch's sums, and spin on the cores that the kernels need.
    torch.set_num_threads(1)
    if name == ReferenceKernels.name:
        return ReferenceKernels(dtype)
    return CpuKernels(name, _INSTRUCTION_SETS[name], dtype, threads)


def load_gpu_kernels(dtype: torch.dtype) -> Kernels:
    """Triton's kernels on the first GPU that this process may use."""
    if not torch.cuda.is_available():
        raise ConfigError(
            f"the device is cuda, but torch {torch.__version__} finds no GPU: check the driver and torch's build,"
            " or set attention.device=cpu"
        )
    gpu: Any = torch.cuda.get_device_properties(0)
    if gpu.major < 8:
        raise ConfigError(f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, and Moesaic needs 8.0 or later")
    if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        raise ConfigError("Triton needs a C compiler and Python's headers on each GPU node, and finds no compiler")
    import triton  # it is installed only with CUDA builds of torch

    from moesaic.workers.kernels.gpu.kernels import TritonKernels

    torch.set_num_threads(1)
    # The name has all that decides the order of a sum. torch's version does so in sampling.
    name = f"triton_sm{gpu.major}{gpu.minor} (Triton {triton.__version__}, torch {torch.__version__})"
    return TritonKernels(name, dtype, torch.device("cuda", 0), gpu.shared_memory_per_block_optin)
