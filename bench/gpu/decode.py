"""Whole decode steps, colocated, from planning to sampling: beside transformers and against the bandwidth limit."""

import argparse
import gc
import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, bfloat16

from bench.gpu.findings import record_figure
from bench.gpu.shapes import SHAPES, config_of, random_model, write_checkpoint
from bench.harness.bare_workers import attention_settings, new_job, run_steps
from bench.harness.device import DEVICE, ON_GPU, Targets, bytes_per_s, device_kernels, seconds
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.attention.execution.build_runner import build_runner
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.attention.sampling.gpu import sample_on_device
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import Model, open_model

PROMPT_TOKENS, STEPS = 128, 16
BANDWIDTH_TARGETS = {1: 0.5, 32: 0.7}  # by concurrency, at the largest shape
BATCH_TOKENS = PROMPT_TOKENS * max(BANDWIDTH_TARGETS)
STORED_LAYERS = 2


def deepened(model: Model, layers: int) -> Model:
    """The stored layers again and again. Each copy is loaded into memory of its own."""
    repeated = tuple(itertools.islice(itertools.cycle(model.weights.layers), layers))
    spec = replace(model.spec, layers=model.spec.layers[:1] * layers)
    return replace(model, spec=spec, weights=replace(model.weights, layers=repeated))


def prompts(vocab_size: int, count: int) -> Tensor:
    return torch.randint(vocab_size, (count, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))


def measure_ours(model: Model) -> dict[int, tuple[float, float]]:
    """By concurrency: a step's seconds, and the bytes that it must read."""
    spec, kernels = model.spec, device_kernels(bfloat16)
    decoder, experts = Decoder(model, kernels, spec.max_positions), LocalExperts(model, kernels, BATCH_TOKENS)
    kv_bytes = 2 * BATCH_TOKENS // BLOCK_TOKENS * decoder.block_bytes[0]
    settings = attention_settings(kv_cache_bytes=kv_bytes, max_batch_tokens=BATCH_TOKENS)
    fast = build_runner(decoder, experts, settings)
    # Random gates do not route uniformly, so the limit counts the experts that the same steps read when not recorded.
    counting = ModelRunner(ForwardRunner(decoder, fast.forward.cache, experts.counting()), sample_on_device)
    results = {}
    for concurrency in BANDWIDTH_TARGETS:
        jobs = [new_job(prompt, max_tokens=STEPS + 1) for prompt in prompts(spec.vocab_size, concurrency).tolist()]
        ends_s = [time.perf_counter() for _ in run_steps(fast, jobs, BATCH_TOKENS)]
        used = [int(np.count_nonzero(experts.take_load())) for _ in run_steps(counting, jobs, BATCH_TOKENS)]
        weight_elements = model.weights.dense_bytes(1) - model.weights.embedding.elements
        weight_elements += sum(used[1:]) // STEPS * 3 * spec.width * spec.expert_width  # the first is the prefill
        cache_bytes = concurrency * (PROMPT_TOKENS + STEPS / 2) / BLOCK_TOKENS * decoder.block_bytes[0]
        step_s = statistics.median(end - start for start, end in itertools.pairwise(ends_s))
        results[concurrency] = step_s, weight_elements * bfloat16.itemsize + cache_bytes
    return results


def measure_transformers(config: Any) -> dict[int, float]:
    model = random_model(config)

    def generate_s(concurrency: int, tokens: int) -> float:
        ids = prompts(config.vocab_size, concurrency).to(DEVICE)
        options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": tokens, "max_new_tokens": tokens}
        return seconds(lambda: model.generate(ids, do_sample=False, pad_token_id=0, **options), repeats=1)

    return {count: (generate_s(count, STEPS + 1) - generate_s(count, 1)) / STEPS for count in BANDWIDTH_TARGETS}


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    shape = parser.parse_args(arguments).shape
    bandwidth, targets, config = bytes_per_s(), Targets(), config_of(shape)
    if ON_GPU:  # the experts may take three quarters of its memory
        layer_bytes = config.num_local_experts * 3 * config.hidden_size * config.intermediate_size * bfloat16.itemsize
        config.num_hidden_layers = min(config.num_hidden_layers, torch.cuda.mem_get_info()[1] * 3 // 4 // layer_bytes)
    print(f"{shape}'s widths, {config.num_hidden_layers} layers, at {bandwidth / 1e9:.0f} GB/s")
    record_figure("bandwidth", bandwidth / 1e9, "GB/s")
    record_figure("depth", config.num_hidden_layers, "layers")

    with tempfile.TemporaryDirectory() as folder:
        stored = open_model(write_checkpoint(Path(folder), config_of(shape, num_hidden_layers=STORED_LAYERS)))
        release_memory()
        ours = measure_ours(deepened(stored, config.num_hidden_layers))
    for concurrency, (step_s, read_bytes) in ours.items():
        share = read_bytes / bandwidth / step_s
        print(f"C={concurrency:<3} Moesaic      {step_s * 1e3:7.2f} ms a step, {share:.0%} of the bandwidth limit")
        record_figure(f"a step at C={concurrency}", step_s * 1e3, "ms")
        if shape == SHAPES[-1]:
            targets.expect(f"the share of the limit at C={concurrency}", share, BANDWIDTH_TARGETS[concurrency])
        else:
            record_figure(f"the share of the limit at C={concurrency}", share, "share")
    release_memory()
    for concurrency, step_s in measure_transformers(config).items():
        print(f"C={concurrency:<3} transformers {step_s * 1e3:7.2f} ms a step")
        record_figure(f"transformers' step at C={concurrency}", step_s * 1e3, "ms")
        targets.expect(f"the speed beside transformers at C={concurrency}", step_s / ours[concurrency][0], 1)
    targets.finish()


if __name__ == "__main__":
    main()
