"""Compiles for a named GPU, without one, every kernel that real steps launch. Prints one JSON line for each.

The tensors are torch's "meta" kind, which have no values: so this also fails if a step reads one on the host.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.harness.bare_workers import new_job
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.sampling import gpu as device_sampler
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.sampling.rules import Query
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.experts import local_experts as local
from moesaic.workers.experts.store import loader
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.interface import ExpertTable
from moesaic.workers.models import decoder
from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.layers import loader as layer_loader
from moesaic.workers.models.model import Model, describe_model
from tests.support.step_plans import plan_of

META = torch.device("meta")
STEPS = [[(0, 300), (0, 1)], [(16, 17)], [(5000, 5001)] * 3, [(7, 8)] * 200, [(0, 16)], [(0, 4096)]]


class NoDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class AnyCheckpoint:
    def __init__(self, method):
        self._method = method

    def __contains__(self, name):
        if name.endswith("_scale_inv"):
            return self._method == "fp8" and "_proj" in name
        return not name.endswith(("_packed", "_scale", "experts.gate_up_proj"))

    def tensor(self, name, *shape, dtypes=("BF16",)):
        return Extent(Path(name), 0, dtypes[0], shape)


def no_values(weight, dtype, quantized=False):
    shape = (weight.shape[0], weight.quantization.row_words(weight.shape[1])) if quantized else weight.shape
    return torch.empty(shape, dtype=torch.int32 if quantized else dtype, device=META)


def run_steps(folder, shared_bytes):
    layer_loader.read_tensor = no_values
    layer_loader.read_expert = lambda own, dtype: [
        no_values(matrix, dtype, own.format.gated) for matrix in own.matrices
    ]
    loader.Loader._load = lambda *arguments: None
    loader.SideStream = lambda device: None
    spec, described = describe_model(folder), ModelConfig.read(folder).values.get("quantization_config", {})
    model = Model(folder, spec, spec.locate(Matrices(AnyCheckpoint(described.get("quant_method")), described)), ())
    kernels = TritonKernels("", torch.bfloat16, META, shared_bytes)
    layers, experts = decoder.Decoder(model, kernels, 8192), local.LocalExperts(model, kernels, 4096)
    options = {"temperature": 1, "top_k": 5, "top_p": 0.5, "presence_penalty": 1, "logprobs": 2}
    cache, penalties = KvCache(layers, 4, 200), Penalties(200, spec.vocab_size, META)
    for step in STEPS:
        plan = plan_of([(Sequence(new_job([0] * end, **options)), start, end) for start, end in step])
        plan.table_updates.extend((0, 0, 0, 1))
        penalties.update(plan)
        logits = layers.logits(ForwardRunner(layers, cache, experts).run(plan))
        queries = [Query(own, plan.sequences[own].prompt, 0, end - 1) for own, _, end, *_ in plan.chunks]
        device_sampler._results(logits, queries, penalties)
    for quantization in () if described else (Quantization(4, 32), Quantization(8, 128)):
        form = ExpertFormat(spec.width, spec.expert_width, quantization, quantization)
        with META:
            blobs = torch.empty(2, kernels.expert_bytes(form), dtype=torch.uint8)
            rows, ids = torch.empty(3, spec.width, dtype=kernels.dtype), torch.empty(3, spec.top_k, dtype=torch.int32)
            table = ExpertTable(blobs, torch.empty(spec.experts, dtype=torch.int32), form)
        kernels.experts(rows, ids, table, rows.repeat(spec.top_k, 1))


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", kernel.asm["ptx"]))),
        "pipelined": "cp.async" in kernel.asm["ptx"],
    }


if __name__ == "__main__":
    triton.runtime.driver.set_active(NoDriver(int(sys.argv[2])))
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    run_steps(Path(sys.argv[1]), int(sys.argv[3]))
    for kernel in compiled.values():
        print(json.dumps(describe(kernel)))
