import ctypes
import functools
import subprocess
from pathlib import Path

import pytest
import torch

from moesaic.workers.kernels.select import available_kernels, load_kernels

HERE = Path(__file__).parent
NATIVE = HERE.parents[2] / "workers" / "kernels" / "native"
EMULATED = "avx512_bf16_emulated"
KERNEL_SETS = ["avx512_bf16", EMULATED, "avx512", "avx2", "portable", "reference"]


@pytest.fixture(scope="session")
def emulated_leaves(tmp_path_factory):
    library = tmp_path_factory.mktemp("emulation") / "avx512_bf16.so"
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi", "-shared", "-fPIC"]
    subprocess.run(["c++", *flags, "-I", HERE / "emulation", NATIVE / "avx512_bf16.cpp", "-o", library], check=True)
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(library)), "moesaic_avx512_bf16"))


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=KERNEL_SETS)
def with_threads(request, dtype):
    """A function from a thread count to each kernel set in turn."""
    if request.param == EMULATED and "portable" in available_kernels():
        from moesaic.workers.kernels.cpu import CpuKernels

        return functools.partial(CpuKernels, EMULATED, request.getfixturevalue("emulated_leaves"), dtype)
    if request.param not in available_kernels():
        pytest.skip(f"{request.param} does not run on this machine")
    return functools.partial(load_kernels, request.param, dtype)


@pytest.fixture
def kernels(with_threads):
    return with_threads(3)
