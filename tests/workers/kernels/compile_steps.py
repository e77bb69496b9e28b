"""Compiles for an H100, without one, the kernels that a model's steps launch. Prints one JSON line for each."""

import json
import sys
from pathlib import Path

import torch

from bench.harness.compiling import META, compile_launches
from bench.harness.meta_model import run_steps
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.tiles import Gpu, TileTable

SHARED_BYTES = 227 << 10

if __name__ == "__main__":
    compiled = compile_launches(90)
    run_steps(Path(sys.argv[1]), TritonKernels("", torch.bfloat16, META, TileTable(Gpu(SHARED_BYTES, 132)), True))
    for kernel in compiled.values():
        print(json.dumps(kernel.describe()))
