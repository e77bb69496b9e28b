"""What `attention.kv_dtype: int8` costs in accuracy, and what it does to the speed at a long context."""

import argparse
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from bench.harness.bare_workers import attention_settings, new_job, run_steps
from bench.perplexity import LENGTH, log_probabilities
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.cluster.machine.limits import usable_cores
from moesaic.router.text.tokenizer import Tokenizer
from moesaic.workers.attention.execution.build_runner import build_runner
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.footprint import sequence_kv_bytes
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import Model

KV_DTYPES = ("auto", "int8")
STEP_TOKENS, OUTPUT_TOKENS = 512, 64


def compare_accuracy(model: Model, ids: list[int], count: int) -> None:
    passages = [ids[end - LENGTH : end] for end in range(LENGTH, len(ids) + 1, LENGTH)][:count]
    targets = torch.tensor([token for passage in passages for token in passage[LENGTH // 2 + 1 :]])
    base, own = (log_probabilities(model.with_kv_dtype(kv_dtype), passages, "model") for kv_dtype in KV_DTYPES)
    base_losses, losses = (-scores[range(len(targets)), targets] for scores in (base, own))
    gaps = losses - base_losses
    change = f"{math.expm1(gaps.mean()):+.2%} ± {gaps.std() / len(gaps) ** 0.5:.2%}"
    print(f"perplexity: {base_losses.mean().exp():.3f} with auto, {losses.mean().exp():.3f} with int8 ({change})")
    print(f"KL divergence: {(base.exp() * (base - own)).sum(1).mean():.4f}")
    print(f"same likeliest token: {(base.argmax(1) == own.argmax(1)).float().mean():.1%}", flush=True)


@torch.inference_mode()
def compare_speed(model: Model, prompt: list[int], kernel_set: str) -> None:
    """The two caches take turns, step by step."""
    kernels = load_kernels(kernel_set, torch.bfloat16, usable_cores())
    experts = LocalExperts(model, kernels, STEP_TOKENS)
    length = len(prompt) + OUTPUT_TOKENS + 1
    runs: dict[str, Iterator[object]] = {}
    sizes = {}
    for kv_dtype in KV_DTYPES:
        own = model.with_kv_dtype(kv_dtype)
        sizes[kv_dtype] = sequence_kv_bytes(own.spec, "bfloat16", length)
        settings = attention_settings(kv_cache_bytes=2 * sizes[kv_dtype], max_model_len=length)
        runner = build_runner(Decoder(own, kernels, length), experts, settings)
        runs[kv_dtype] = run_steps(runner, [new_job(prompt, max_tokens=OUTPUT_TOKENS + 1)], STEP_TOKENS)
    steps_s: dict[str, list[float]] = {kv_dtype: [] for kv_dtype in KV_DTYPES}
    for _ in range(math.ceil(len(prompt) / STEP_TOKENS) + OUTPUT_TOKENS):
        for kv_dtype, run in runs.items():
            start = time.perf_counter()
            next(run)
            steps_s[kv_dtype].append(time.perf_counter() - start)
    print(f"one stream after {len(prompt):,} tokens, {kernels.name} kernels")
    for kv_dtype, own_s in steps_s.items():
        prefill = f"prefill {len(prompt) / sum(own_s[:-OUTPUT_TOKENS]):.0f} tokens/s"
        decode = f"decode {1 / statistics.median(own_s[-OUTPUT_TOKENS:]):.1f} tokens/s"
        print(f"{kv_dtype}: KV cache {sizes[kv_dtype] >> 20} MiB, {prefill}, {decode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--passages", type=int, default=10, help="for the accuracy; 0 leaves it out")
    parser.add_argument("--context", type=int, default=8192, help="tokens, for the speed; 0 leaves it out")
    parser.add_argument("--kernels", default="auto", help="for the speed")
    arguments = parser.parse_args()
    model = fetch_model(arguments.model)
    ids = Tokenizer(model.folder).encode(arguments.text.read_text()).ids
    if arguments.passages:
        compare_accuracy(model, ids, arguments.passages)
    if arguments.context:
        compare_speed(model, ids[: arguments.context], arguments.kernels)


if __name__ == "__main__":
    main()
