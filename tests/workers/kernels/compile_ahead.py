"""Compiles for a named GPU, without one, every kernel that real steps launch. Prints one JSON line for each."""

import json
import sys
from pathlib import Path

import torch
import triton

from bench.harness.compiling import META, compile_launches
from bench.harness.meta_model import run_steps
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.tiles import Gpu, TileTable
from moesaic.workers.kernels.interface import ExpertTable
from moesaic.workers.models.model import describe_model


def run_integer_experts(spec, kernels):
    for quantization in (Quantization(4, 32), Quantization(8, 128)):
        form = ExpertFormat(spec.width, spec.expert_width, quantization, quantization)
        with META:
            blobs = torch.empty(2, kernels.expert_bytes(form), dtype=torch.uint8)
            rows, ids = torch.empty(3, spec.width, dtype=kernels.dtype), torch.empty(3, spec.top_k, dtype=torch.int32)
            table = ExpertTable(blobs, torch.empty(spec.experts, dtype=torch.int32), form)
        kernels.experts(rows, ids, table, rows.repeat(spec.top_k, 1))


if __name__ == "__main__":
    folder, capability, shared_bytes, dtype = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    compiled = compile_launches(capability)
    kernels = TritonKernels("", getattr(torch, dtype), META, TileTable(Gpu(shared_bytes, 132)), capability >= 89)
    run_steps(folder, kernels)
    if "quantization_config" not in (folder / "config.json").read_text():
        run_integer_experts(describe_model(folder), kernels)
    for kernel in compiled.values():
        print(json.dumps(kernel.describe() | {"triton": triton.__version__}))
