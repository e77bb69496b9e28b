"""Compiles for a named GPU, without one, the kernels that use an int8 cache. Prints one JSON line for each."""

import json
import sys

import torch

from bench.harness.compiling import META, compile_launches
from moesaic.workers.kernels.formats import Heads
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.tiles import Gpu, TileTable
from moesaic.workers.kernels.interface import Paging
from tests.workers.kernels.operations import Latent, attention_step, int8_block_bytes, random_sequences, rotations_for

if __name__ == "__main__":
    compiled = compile_launches(int(sys.argv[2]))
    kernels = TritonKernels("", torch.bfloat16, META, TileTable(Gpu(int(sys.argv[3]), 132)))
    for heads in (Heads(64, 8, 64, window=128), Latent(128, 512, 64)):  # gpt-oss and DeepSeek
        with META:
            paging = Paging(*(torch.empty(shape, dtype=torch.int32) for shape in (5, 5, 2, 1, (1, 4))))
            cache = torch.empty(4, int8_block_bytes(heads), dtype=torch.int8)
            attention_step(kernels, heads, random_sequences(heads, [5])[0], rotations_for(heads, 5), paging, cache)
    for kernel in compiled.values():
        print(json.dumps(kernel.describe()))
