"""Compiles for a named GPU, without one, every kernel that real steps launch. Prints one JSON line for each."""

import json
import re
import sys
from pathlib import Path

import torch
import triton

from bench.harness.compiling import META, compile_launches
from bench.harness.meta_model import run_steps
from moesaic.workers.exchange.device.carrier import IpcCarrier
from moesaic.workers.exchange.device.passes import Passes
from moesaic.workers.exchange.device.splitter import DeviceSplitter
from moesaic.workers.exchange.protocol.buffers import Slot
from moesaic.workers.exchange.protocol.terms import LinkTerms
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.tiles import Gpu, TileTable
from moesaic.workers.kernels.interface import ExpertTable


def run_integer_experts(spec, kernels):
    for quantization in (Quantization(4, 32, False, "float16", True), Quantization(8, 128, False, "bfloat16")):
        form = ExpertFormat(spec.width, spec.expert_width, quantization, quantization, ordered=quantization.zeros)
        with META:
            blobs = torch.empty(2, kernels.expert_bytes(form), dtype=torch.uint8)
            rows, ids = torch.empty(3, spec.width, dtype=kernels.dtype), torch.empty(3, spec.top_k, dtype=torch.int32)
            table = ExpertTable(blobs, torch.empty(spec.experts, dtype=torch.int32), form)
        kernels.experts(rows, ids, table, rows.repeat(spec.top_k, 1))


def run_exchange(spec, form, kernels):
    """Both ends of an `ipc` link."""
    fp8_group = 128 if kernels.rounds_to_fp8 and form.gated and form.gated.is_fp8 else 0
    terms = LinkTerms("", str(kernels.dtype)[6:], 58, spec.experts, spec.width, spec.top_k, fp8_group=fp8_group)
    splitter, carrier, passes = DeviceSplitter(terms, kernels), IpcCarrier(META), Passes(terms, kernels, form)
    for layer, tokens in enumerate((1, 16, 300)):
        rows = torch.empty(tokens, spec.width, dtype=kernels.dtype, device=META)
        ids = torch.empty(tokens, spec.top_k, dtype=torch.int32, device=META)
        slot = Slot(layer, tokens, [], rows.repeat(spec.top_k, 1), 0)
        carrier.put(slot, layer, splitter.split(slot, layer, rows, ids, ids.float()).counts)
        carrier.wait(slot)
        passes._new_buffers(tokens)
        passes._link_count = tokens
        passes.run()


if __name__ == "__main__":
    folder, capability, shared_bytes, dtype = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    compiled = compile_launches(capability)
    kernels = TritonKernels("", getattr(torch, dtype), META, TileTable(Gpu(shared_bytes, 132)), capability >= 89)
    model = run_steps(folder, kernels)
    run_exchange(model.spec, model.weights.moe_layers[0].expert_format, kernels)
    if "quantization_config" not in (folder / "config.json").read_text():
        run_integer_experts(model.spec, kernels)
    for kernel in compiled.values():
        atomics = sorted(set(re.findall(r"\b(?:atom|red|ld)\.[\w.]*sys[\w.]*", kernel.kernel.asm["ptx"])))
        print(json.dumps(kernel.describe() | {"triton": triton.__version__, "atomics": atomics}))
