"""The expert and attention kernels at Granite's shapes, with weights streamed from memory."""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
from torch import bfloat16, int32

from bench.harness.random_weights import random_expert
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.formats import MXFP4, NVFP4, ExpertFormat, Heads, Quantization
from moesaic.workers.kernels.interface import ExpertTable, Kernels, Paging
from moesaic.workers.kernels.memory import allocate

WIDTH, INNER, TOP_K, LAYERS = 1024, 512, 8, 24
HEADS = Heads(16, 8, 64)
FORMATS = {
    "bf16": None,
    "int8": Quantization(8, 128, scales="bfloat16"),
    "int4": Quantization(4, 32, scales="bfloat16", zeros=True),
    "fp8": Quantization(8, 128, floats=True, shared=True),
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}


def seconds_per_layer(run_layer: Callable[[int], object]) -> float:
    """The median over passes through all layers, which together outgrow any cache."""
    passes = []
    for _ in range(7):
        start = time.perf_counter()
        for layer in range(LAYERS):
            run_layer(layer)
        passes.append(time.perf_counter() - start)
    return statistics.median(passes) / LAYERS


def report(label: str, seconds: float, read_bytes: int, flops: int) -> None:
    print(
        f"{label:<44}{seconds * 1e3:8.2f} ms{read_bytes / seconds / 1e9:7.1f} GB/s{flops / seconds / 1e9:8.0f} GFLOP/s"
    )


def measure_experts(kernels: Kernels, name: str, tokens: int) -> None:
    form = ExpertFormat(WIDTH, INNER, FORMATS[name], FORMATS[name])
    blobs, expert = allocate((LAYERS, TOP_K, kernels.expert_bytes(form)), torch.uint8), random_expert(form, bfloat16)
    for blob in blobs.flatten(0, 1):
        kernels.pack_expert(form, expert, blob)
    slots = torch.arange(TOP_K, dtype=int32)
    tables = [ExpertTable(layer, slots, form) for layer in blobs]
    rows, ids = torch.randn(tokens, WIDTH).to(bfloat16), slots.repeat(tokens, 1)
    out = torch.empty(tokens * TOP_K, WIDTH, dtype=bfloat16)
    seconds = seconds_per_layer(lambda layer: kernels.experts(rows, ids, tables[layer], out))
    report(f"{name} experts, {tokens} rows each", seconds, blobs[0].nbytes, 6 * tokens * TOP_K * WIDTH * INNER)


def measure_attention(kernels: Kernels, sequences: int, new_tokens: int, length: int) -> None:
    blocks = torch.arange(sequences * blocks_for(length), dtype=int32).view(sequences, -1)
    cache = allocate((LAYERS, blocks.numel(), *kernels.block_shape(HEADS)), bfloat16).uniform_(-1, 1).unbind()
    positions = torch.arange(length - new_tokens, length, dtype=int32).repeat(sequences)
    counting = torch.arange(sequences + 1, dtype=int32)
    paging = Paging(positions, positions, counting * new_tokens, counting[:-1], blocks)
    queries = torch.randn(len(positions), HEADS.query_heads * HEADS.dim).to(bfloat16)
    seconds = seconds_per_layer(lambda layer: kernels.attend(queries, HEADS, 0.125, paging, cache[layer]))
    flops = 4 * int((positions + 1).sum()) * queries.shape[1]
    report(f"attention, {sequences} x {new_tokens} tokens at length {length}", seconds, cache[0].nbytes, flops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--activations", choices=["model", "int8"], default="model")
    arguments = parser.parse_args()
    kernels = load_kernels(arguments.kernels, bfloat16, arguments.threads, arguments.activations)
    print(f"{kernels.name} kernels, {arguments.threads} threads")
    for tokens in (1, 2, 4, 8, 32, 128):
        for name in FORMATS:
            measure_experts(kernels, name, tokens)
    for shape in ((1, 1, 4096), (32, 1, 10 * BLOCK_TOKENS), (4, 128, 128), (1, 256, 2048)):
        measure_attention(kernels, *shape)


if __name__ == "__main__":
    main()
