"""Experts that come from pinned DRAM, against the rate of plain copies; and quantized experts, beside bfloat16."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import bfloat16, int32, uint8

from bench.gpu.findings import record_figure
from bench.gpu.shapes import SHAPES, config_of, write_checkpoint
from bench.harness.device import DEVICE, ON_GPU, device_kernels, seconds
from bench.harness.random_weights import random_expert
from moesaic.workers.experts.store.interface import open_store
from moesaic.workers.experts.store.tier import Budget
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.interface import ExpertTable
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import Model, open_model

FORMATS = {"bf16": None, "int8": Quantization(8, 128 if ON_GPU else 32), "int4": Quantization(4, 32)}
TOKENS = (1, 32, 4096 if ON_GPU else 64)


def routed(model: Model, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    spec = model.spec
    rows = torch.randn(tokens, spec.width, dtype=bfloat16, device=DEVICE)
    ids = torch.rand(tokens, spec.experts, device=DEVICE).topk(spec.top_k).indices.int()
    return rows, ids, rows.repeat(spec.top_k, 1)


def measure_streaming(model: Model) -> None:
    spec, kernels = model.spec, device_kernels(bfloat16)
    held = [(layer, expert) for layer in range(spec.moe_layer_count) for expert in range(spec.experts)]
    expert_bytes, call = kernels.expert_bytes(model.weights.moe_layers[0].expert_format), routed(model, 256)
    budgets = [Budget("hbm", DEVICE, expert_bytes * len(held) // 4), Budget("dram", CPU, None)]
    with contextlib.closing(open_store(model, kernels, held, budgets)) as store:

        def step() -> None:
            for layer in range(spec.moe_layer_count):
                store.run(layer, *call)

        step_s, before = seconds(step), store.measure()["dram"].read_bytes
        step()
        rate = (store.measure()["dram"].read_bytes - before) / step_s
    source = torch.empty(expert_bytes * spec.experts, dtype=uint8, pin_memory=ON_GPU)
    copy_s = seconds(partial(torch.empty_like(source, device=DEVICE).copy_, source, non_blocking=True))
    print(f"with a quarter in HBM, a prefill streams {rate / 1e9:.1f} GB/s; a copy {source.nbytes / copy_s / 1e9:.1f}")
    record_figure("a prefill from DRAM", rate / 1e9, "GB/s")
    record_figure("a copy from DRAM", source.nbytes / copy_s / 1e9, "GB/s")


def measure_format(model: Model, name: str) -> None:
    spec, kernels = model.spec, device_kernels(bfloat16)
    form = ExpertFormat(spec.width, spec.expert_width, FORMATS[name], FORMATS[name])
    blob = torch.empty(kernels.expert_bytes(form), dtype=uint8, device=DEVICE)
    kernels.pack_expert(form, random_expert(form, bfloat16), blob)
    table = ExpertTable(blob.repeat(spec.experts, 1), torch.arange(spec.experts, dtype=int32, device=DEVICE), form)
    for tokens in TOKENS:
        rows, ids, out = routed(model, tokens)
        layer_s = seconds(partial(kernels.experts, rows, ids, table, out), as_graph=True)
        print(f"{name} {tokens:5} tokens {layer_s * 1e6:8.1f} us a layer")
        record_figure(f"{name} with {tokens} tokens", layer_s * 1e6, "us")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = open_model(write_checkpoint(Path(folder), config_of(SHAPES[-1], num_hidden_layers=2, vocab_size=256)))
        measure_streaming(model)
    for name in FORMATS:
        measure_format(model, name)


if __name__ == "__main__":
    main()
