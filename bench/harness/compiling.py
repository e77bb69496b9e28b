"""Compiling Triton kernels for a named GPU, without one. The process must not have TRITON_INTERPRET set."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

META = torch.device("meta")  # its tensors have shapes but no values


class Compiled(NamedTuple):
    """One variant of a kernel, and the named arguments of the launch that asked for it."""

    kernel: Any
    options: dict[str, Any]

    def dump(self, what: str) -> str:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.kernel.asm["cubin"])
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, file.name], text=True)

    def describe(self) -> dict[str, Any]:
        usage = dict(re.findall(r"(REG|STACK):(\d+)", self.dump("-res-usage")))
        ptx = self.kernel.asm["ptx"]
        return {
            "name": self.kernel.name,
            "shared_bytes": self.kernel.metadata.shared,
            "registers": int(usage["REG"]),
            "spilled_bytes": int(usage["STACK"]),
            "products": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))),
            "has_fp8_products": bool(re.search(r"mma\S*\.e4m3\.e4m3", ptx)),
            "pipelined": "cp.async" in ptx,
        }


class _NoDriver:
    def __init__(self, capability: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_launches(capability: int) -> dict[str, Compiled]:
    """From now on a launch only compiles its kernel, and adds it to the result."""
    triton.runtime.driver.set_active(_NoDriver(capability))
    compiled: dict[str, Compiled] = {}
    run = triton.JITFunction.run

    def compile_only(function: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = Compiled(kernel, options)

    triton.JITFunction.run = compile_only
    return compiled
