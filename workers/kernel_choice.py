"""Choosing a kernel set for this machine."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from moesaic.protos.errors import ConfigError
from moesaic.workers.kernels import reference
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.checkpoint.digests import cache_folder

try:
    from moesaic.workers.kernels._native import instruction_sets, integer_leaves
    from moesaic.workers.kernels.cpu import CpuKernels
except ModuleNotFoundError:  # installed without a compiler
    _INSTRUCTION_SETS = {}
else:
    _INSTRUCTION_SETS = instruction_sets()

_FP8_CAPABILITY = (8, 9)


def available_kernels() -> list[str]:
    """The kernel sets that run on this processor, fastest first."""
    return [*_INSTRUCTION_SETS, reference.NAME]


def load_kernels(name: str, dtype: torch.dtype, threads: int, activations: str = "auto") -> Kernels:
    """The kernel set of that name, or for "auto" the fastest that has all that is asked. Leaves torch one thread."""
    available = available_kernels()
    if dtype is torch.float16 or activations == "fp8":
        if name not in ("auto", reference.NAME):
            asked = "dtype=float16" if dtype is torch.float16 else "activations=fp8"
            raise ConfigError(f"kernels: '{name}' cannot run {asked}. On a CPU, only the reference kernels can")
        name = reference.NAME
    if name == "auto":
        name = available[0]
    if name not in available:
        raise ConfigError(f"kernels: '{name}' does not run on this machine, which has {', '.join(available)}")
    # More threads would change the order of torch's sums, and spin on the cores that the kernels need.
    torch.set_num_threads(1)
    if name == reference.NAME:
        return reference.ReferenceKernels(dtype, activations)
    integers = integer_leaves()[name][0] if activations == "int8" else 0
    return CpuKernels(name, _INSTRUCTION_SETS[name], dtype, threads, integers)


def load_gpu_kernels(dtype: torch.dtype, activations: str = "auto") -> Kernels:
    """Triton's kernels on the first GPU that this process may use."""
    if not torch.cuda.is_available():
        raise ConfigError(
            f"the device is cuda, but torch {torch.__version__} finds no GPU: check the driver and torch's build,"
            " or set attention.device=cpu"
        )
    gpu: Any = torch.cuda.get_device_properties(0)
    if gpu.major < 8:
        raise ConfigError(f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, and Moesaic needs 8.0 or later")
    has_fp8 = (gpu.major, gpu.minor) >= _FP8_CAPABILITY
    if activations == "fp8" and not has_fp8:
        raise ConfigError(f"activations=fp8 needs compute capability 8.9, and {gpu.name} has {gpu.major}.{gpu.minor}")
    if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        raise ConfigError("Triton needs a C compiler and Python's headers on each GPU node, and finds no compiler")
    import triton  # it is installed only with CUDA builds of torch

    from moesaic.workers.kernels.gpu.kernels import TritonKernels
    from moesaic.workers.kernels.gpu.tiles import Gpu, TileTable

    torch.set_num_threads(1)
    # Whoever asks for float32 wants its precision, so "auto" then leaves rows as they are.
    rounds_to_fp8 = activations == "fp8" or (activations == "auto" and has_fp8 and dtype is not torch.float32)
    # The name has all that decides the order of a sum. torch's version does so in sampling.
    details = f"Triton {triton.__version__}, torch {torch.__version__}{', FP8 activations' if rounds_to_fp8 else ''}"
    tiles = TileTable.read(Gpu(gpu.shared_memory_per_block_optin, gpu.multi_processor_count), tiles_path(dtype))
    name = f"triton_sm{gpu.major}{gpu.minor} ({details})"
    return TritonKernels(name, dtype, torch.device("cuda", 0), tiles, rounds_to_fp8)


def tiles_path(dtype: torch.dtype) -> Path:
    """Where the tuned tiles of this GPU are. They were checked to change no bit only with this Triton and dtype."""
    import triton

    name = f"{torch.cuda.get_device_properties(0).name} triton {triton.__version__} {str(dtype).removeprefix('torch.')}"
    return cache_folder() / "tiles" / f"{re.sub(r'[^a-z0-9.]+', '-', name.lower())}.json"
