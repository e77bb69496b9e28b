"""The expert and attention kernels at Granite's shapes, with weights streamed from memory."""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
from torch import bfloat16, int32

from moesaic.protos.blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernels.interface import ExpertTable, Heads, Kernels, Paging
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.kernels.select import load_kernels

WIDTH, INNER, TOP_K, LAYERS = 1024, 512, 8, 24
HEADS = Heads(16, 8, 64)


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
    print(f"{label:<44}{read_bytes / seconds / 1e9:7.1f} GB/s{flops / seconds / 1e9:8.0f} GFLOP/s")


def measure_experts(kernels: Kernels, tokens: int) -> None:
    blobs = allocate((LAYERS, TOP_K, kernels.expert_bytes(WIDTH, INNER)), torch.uint8)
    gate, up, down = (torch.randn(3, INNER, WIDTH) / 32).to(bfloat16)
    for blob in blobs.flatten(0, 1):
        kernels.pack_expert(gate, up, down.view(WIDTH, INNER), blob)
    slots = torch.arange(TOP_K, dtype=int32)
    tables = [ExpertTable(layer, slots, INNER) for layer in blobs]
    rows, ids = torch.randn(tokens, WIDTH).to(bfloat16), slots.repeat(tokens, 1)
    out = torch.empty(tokens * TOP_K, WIDTH, dtype=bfloat16)
    seconds = seconds_per_layer(lambda layer: kernels.experts(rows, ids, tables[layer], out))
    report(f"experts, {tokens} rows each", seconds, blobs[0].nbytes, 6 * tokens * TOP_K * WIDTH * INNER)


def measure_attention(kernels: Kernels, sequences: int, new_tokens: int, length: int) -> None:
    blocks = torch.arange(sequences * blocks_for(length), dtype=int32).view(sequences, -1)
    cache = allocate((LAYERS, blocks.numel(), *kernels.block_shape(HEADS)), bfloat16).uniform_(-1, 1).unbind()
    positions = torch.arange(length - new_tokens, length, dtype=int32).repeat(sequences)
    paging = Paging(positions, positions, torch.arange(sequences + 1, dtype=int32) * new_tokens, blocks)
    queries = torch.randn(len(positions), HEADS.query_heads * HEADS.dim).to(bfloat16)
    seconds = seconds_per_layer(lambda layer: kernels.attend(queries, HEADS, 0.125, paging, cache[layer]))
    flops = 4 * int((positions + 1).sum()) * queries.shape[1]
    report(f"attention, {sequences} x {new_tokens} tokens at length {length}", seconds, cache[0].nbytes, flops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    kernels = load_kernels(arguments.kernels, bfloat16, arguments.threads)
    print(f"{kernels.name} kernels, {arguments.threads} threads")
    for tokens in (1, 2, 4, 8, 32, 128):
        measure_experts(kernels, tokens)
    for shape in ((1, 1, 4096), (32, 1, 10 * BLOCK_TOKENS), (1, 256, 2048)):
        measure_attention(kernels, *shape)


if __name__ == "__main__":
    main()
