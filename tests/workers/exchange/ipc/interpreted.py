"""Workers with Triton's kernels and `ipc` links. Without a GPU they run under the interpreter, over shared memory.

Run as a module, it is one such worker, as `bare_workers` starts them.
"""

import json
import sys

import torch

from bench.harness import bare_workers
from bench.harness.device import ON_GPU
from moesaic.workers import device
from moesaic.workers.models.checkpoint.schemes.activations import Activations
from tests.support.capture import simulate_graphs
from tests.support.triton import triton_kernels


def use_triton(set_attribute):
    if not ON_GPU:
        set_attribute(device, "load_kernels", lambda name, dtype, threads, activations: _kernels(dtype, activations))
        set_attribute(Activations, "choose", _choose_as_for_a_gpu)
        set_attribute(bare_workers.WorkerProcess, "module", __spec__.name)
        simulate_graphs(set_attribute)


def _choose_as_for_a_gpu(activations, setting, device, dtype, choose=Activations.choose):
    return choose(activations, setting, "cuda", dtype)


def _kernels(dtype, activations):
    torch.set_num_threads(1)
    return triton_kernels(dtype, "model" if activations == "model" else "fp8")


if __name__ == "__main__":
    use_triton(setattr)
    bare_workers.serve(json.loads(sys.argv[1]))
