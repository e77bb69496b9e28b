"""Decoding with NVFP4 experts against bfloat16 ones, at real widths, with the weights streamed from memory."""

import argparse
import os
import statistics
import time

import torch
from torch import Tensor, bfloat16, int32

from bench.harness.random_weights import random_expert
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.formats import NVFP4, SILU, Activation, ExpertFormat, Quantization
from moesaic.workers.kernels.interface import ExpertTable, Kernels
from moesaic.workers.kernels.memory import allocate

TARGET = 2.0
# Each model's width, its experts' inner width and activation, its experts in a layer, and those of a token.
MODELS = {
    "Qwen3.5-35B-A3B": (2048, 512, SILU, 256, 8),
    "Qwen3-30B-A3B": (2048, 768, SILU, 128, 8),
    "Nemotron-3-Nano": (2688, 1856, Activation("relu2"), 128, 6),
    "DeepSeek-V3": (7168, 2048, SILU, 256, 8),
}
_LAYER_BYTES = 3 << 30  # in bfloat16; a larger layer is cut down to this
_ROUNDS = 9
_ROUND_PAIRS = 64


class Layer:
    """One layer's experts, each with its own copy of the same random weights."""

    def __init__(self, kernels: Kernels, form: ExpertFormat, experts: int) -> None:
        self._kernels = kernels
        blobs = allocate((experts, kernels.expert_bytes(form)), torch.uint8)
        kernels.pack_expert(form, random_expert(form, bfloat16), blobs[0])
        blobs[1:] = blobs[0]
        self._table = ExpertTable(blobs, torch.arange(experts, dtype=int32), form)
        self.expert_bytes = blobs.shape[1]

    def time_s(self, rows: Tensor, steps: list[Tensor]) -> float:
        """Of one step, on average."""
        out = rows.repeat(steps[0].shape[1], 1)
        start = time.perf_counter()
        for ids in steps:
            self._kernels.experts(rows, ids, self._table, out)
        return (time.perf_counter() - start) / len(steps)


def _steps(tokens: int, experts: int, top_k: int, first: int) -> list[Tensor]:
    """A lone token goes through the experts in turn from `first` on, so that it never finds one in a cache."""
    count = max(_ROUND_PAIRS // (tokens * top_k), 1)
    if tokens == 1:
        return list(((first + torch.arange(count * top_k, dtype=int32)) % experts).view(count, 1, top_k))
    return [torch.rand(tokens, experts).topk(top_k).indices.int() for _ in range(count)]


def measure(kernels: Kernels, name: str, batches: list[int]) -> list[float]:
    """Print a line for each batch, and return the speed-ups. The two formats take turns, since machines are noisy."""
    width, inner, activation, experts, top_k = MODELS[name]

    def form(quantization: Quantization | None) -> ExpertFormat:
        return ExpertFormat(width, inner, quantization, quantization, activation)

    held = min(experts, _LAYER_BYTES // kernels.expert_bytes(form(None)))
    plain, packed = Layer(kernels, form(None), held), Layer(kernels, form(NVFP4), held)
    gains = []
    for batch in batches:
        tokens = max(batch * held // experts, 1)  # so that an expert gets as many rows as in the whole layer
        rows = torch.randn(tokens, width).to(bfloat16)
        rounds = [_steps(tokens, held, top_k, index * _ROUND_PAIRS) for index in range(_ROUNDS)]
        times = [(plain.time_s(rows, steps), packed.time_s(rows, steps)) for steps in rounds]
        plain_s, packed_s = map(statistics.median, zip(*times, strict=True))
        used = statistics.mean(len(set(ids.flatten().tolist())) for steps in rounds for ids in steps)
        gains.append(plain_s / packed_s)
        print(
            f"{name:<17}{batch:>6}{plain_s * 1e3:10.2f} ms{used * plain.expert_bytes / plain_s / 1e9:6.1f} GB/s"
            f"{packed_s * 1e3:9.2f} ms{used * packed.expert_bytes / packed_s / 1e9:6.1f} GB/s"
            f"{gains[-1]:9.2f}{plain.expert_bytes / packed.expert_bytes:7.2f}"
        )
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32], help="requests that decode at once")
    arguments = parser.parse_args()
    kernels = load_kernels(arguments.kernels, bfloat16, arguments.threads)
    print(f"{kernels.name} kernels, {arguments.threads} threads. The limit is the ratio of the formats' sizes.")
    print(f"{'one layer of':<17}{'batch':>6}{'bfloat16':>24}{'NVFP4':>23}{'speed-up':>9}{'limit':>7}")
    least = min(gain for name in arguments.models for gain in measure(kernels, name, arguments.batches))
    print(f"The least speed-up is {least:.2f}, and the target is {TARGET}: {'met' if least >= TARGET else 'missed'}.")


if __name__ == "__main__":
    main()
