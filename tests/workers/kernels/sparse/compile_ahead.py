"""Compiles for a named GPU, without one, the kernels that a model's steps launch. Prints a JSON line for each of those
that belong to sparse attention or to hyper-connections.
"""

import json
import sys
from pathlib import Path

import torch

from bench.harness.compiling import META, compile_launches
from bench.harness.meta_model import run_steps
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.tiles import Gpu, TileTable
from moesaic.workers.kernels.hyper import triton_kernels
from moesaic.workers.kernels.sparse import gpu_attention, gpu_entries, gpu_selection

if __name__ == "__main__":
    folder, capability, shared_bytes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    compiled = compile_launches(capability)
    run_steps(folder, TritonKernels("", torch.bfloat16, META, TileTable(Gpu(shared_bytes, 132))))
    for own in compiled.values():
        if any(
            hasattr(module, own.kernel.name) for module in (gpu_attention, gpu_entries, gpu_selection, triton_kernels)
        ):
            print(json.dumps(own.describe()))
