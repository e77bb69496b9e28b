"""Compiles for a named GPU, without one, the kernels that a model's steps launch. Prints one JSON line for each."""

import json
import sys
from pathlib import Path

import torch

from bench.harness.compiling import META, compile_launches
from bench.harness.meta_model import run_steps
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.tiles import Gpu, TileTable

if __name__ == "__main__":
    folder, capability, shared_bytes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    compiled = compile_launches(capability)
    run_steps(folder, TritonKernels("", torch.bfloat16, META, TileTable(Gpu(shared_bytes, 132))))
    for kernel in compiled.values():
        print(json.dumps(kernel.describe()))
