"""This machine's limits, and the most tokens/s that they allow on the standard workload."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch

from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.model import Model


def _best_s(work: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start_s = time.perf_counter()
        work()
        return time.perf_counter() - start_s

    return min(once() for _ in range(repeats))


def _product_s(size: int, dtype: torch.dtype) -> float:
    matrix = torch.randn(size, size).to(dtype)
    return _best_s(partial(torch.matmul, matrix, matrix), 5)


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flops_per_s: float

    @classmethod
    def measure(cls) -> Self:
        """The best of torch's reads of 1 GiB, and of its matrix products in the faster of float32 and bfloat16."""
        memory = allocate((1 << 14, 1 << 14), torch.float32).fill_(1)
        read_s = min(_best_s(memory.sum, 5), _best_s(lambda: memory @ memory[0], 5))
        # A small product chooses the dtype, since without AVX-512 a large one in bfloat16 takes many seconds.
        dtype = min((torch.float32, torch.bfloat16), key=partial(_product_s, 384))
        return cls(memory.nbytes / read_s, 2 * 1536**3 / _product_s(1536, dtype))

    def or_better(self, other: Self) -> Self:
        return type(self)(max(self.bytes_per_s, other.bytes_per_s), max(self.flops_per_s, other.flops_per_s))

    def tokens_per_s(self, model: Model, concurrency: int, prompt_tokens: int, output_tokens: int) -> float:
        """In bfloat16 and under uniform routing, counting only the weights' bytes and their products."""
        spec, head = model.spec, model.weights.head.elements
        dense = model.weights.dense_bytes(1) - head - (model.weights.embedding != model.weights.head) * head
        expert = spec.moe_layer_count * 3 * spec.width * spec.expert_width

        def step_s(tokens: int) -> float:
            used = spec.experts * (1 - (1 - spec.top_k / spec.experts) ** tokens)
            flops = 2 * (tokens * (dense + spec.top_k * expert) + concurrency * head)
            return float(max(2 * (dense + head + used * expert) / self.bytes_per_s, flops / self.flops_per_s))

        total_s = step_s(concurrency * prompt_tokens) + (output_tokens - 1) * step_s(concurrency)
        return concurrency * output_tokens / total_s
