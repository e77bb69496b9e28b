"""Perplexity of checkpoints on a text, and their KL divergence from the first.

It follows llama.cpp's `llama-perplexity`: passages of 512 tokens, of which the second half is scored.
"""

import argparse
import math
import os
from pathlib import Path

import torch
from torch import Tensor

from bench.harness.bare_workers import new_job
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.router.text.tokenizer import Tokenizer
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import Model

LENGTH = 512


@torch.inference_mode()
def log_probabilities(model: Model, passages: list[list[int]]) -> Tensor:
    """[scored tokens, vocabulary]."""
    kernels = load_kernels("auto", torch.bfloat16, os.cpu_count() or 1)
    decoder = Decoder(model, kernels, LENGTH)
    cache = KvCache(decoder, max(model.spec.cache.sequence_blocks(LENGTH)) + blocks_for(LENGTH), max_running=1)
    forward = ForwardRunner(decoder, cache, LocalExperts(model, kernels, LENGTH))
    scored = []
    for passage in passages:
        sequence = Sequence(new_job(passage[:-1]))
        sequence.next_logits = LENGTH // 2
        scheduler = Scheduler(CacheManager(cache.blocks, model.spec.cache), LENGTH, 1, prefix_cache=False)
        scheduler.add(sequence)
        scored.append(decoder.logits(forward.run(scheduler.plan())).log_softmax(1))
    return torch.cat(scored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="one that no checkpoint was calibrated on")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--passages", type=int, default=10)
    arguments = parser.parse_args()
    models = list(map(fetch_model, arguments.models))
    ids = Tokenizer(models[0].folder).encode(arguments.text.read_text()).ids
    passages = [ids[end - LENGTH : end] for end in range(LENGTH, len(ids) + 1, LENGTH)][: arguments.passages]
    targets = torch.tensor([token for passage in passages for token in passage[LENGTH // 2 + 1 :]])
    base = log_probabilities(models[0], passages)
    print("| | perplexity | change | KL divergence | same likeliest token |\n" + "|---" * 5 + "|")
    for name, model in zip(arguments.models, models, strict=True):
        own = base if model is models[0] else log_probabilities(model, passages)
        losses, base_losses = (-scores[range(len(targets)), targets] for scores in (own, base))
        gaps = losses - base_losses
        change = f"{math.expm1(gaps.mean()):+.1%} ± {gaps.std() / len(gaps) ** 0.5:.1%}"
        divergence = (base.exp() * (base - own)).sum(1).mean()
        same = (base.argmax(1) == own.argmax(1)).float().mean()
        print(f"| {name} | {losses.mean().exp():.3f} | {change} | {divergence:.4f} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
