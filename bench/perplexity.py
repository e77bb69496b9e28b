"""Perplexity of checkpoints on a text, and their KL divergence from the first.

It follows llama.cpp's `llama-perplexity`: passages of 512 tokens, of which the second half is scored.
"""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor

from bench.harness.bare_workers import new_job
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.cluster.machine.limits import usable_cores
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
def log_probabilities(model: Model, passages: list[list[int]], activations: str) -> Tensor:
    """[scored tokens, vocabulary]."""
    kernels = load_kernels("auto", torch.bfloat16, usable_cores(), activations)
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


def compare(text: Path, names: list[str], count: int, activations: list[str]) -> list[float]:
    """Print a table over `count` passages, and return its KL divergences. The first model is the base."""
    models = list(map(fetch_model, names))
    ids = Tokenizer(models[0].folder).encode(text.read_text()).ids
    passages = [ids[end - LENGTH : end] for end in range(LENGTH, len(ids) + 1, LENGTH)][:count]
    targets = torch.tensor([token for passage in passages for token in passage[LENGTH // 2 + 1 :]])
    base = log_probabilities(models[0], passages, "model")
    print("| | activations | size | perplexity | change | KL divergence | same likeliest token |\n" + "|---" * 7 + "|")
    divergences = []
    for name, model in zip(names, models, strict=True):
        size = f"{sum(path.stat().st_size for path in model.folder.glob('*.safetensors')) / 1e6:,.0f} MB"
        for rounding in ("model",) if model is models[0] else activations:
            own = base if model is models[0] else log_probabilities(model, passages, rounding)
            losses, base_losses = (-scores[range(len(targets)), targets] for scores in (own, base))
            gaps = losses - base_losses
            change = f"{math.expm1(gaps.mean()):+.2%} ± {gaps.std() / len(gaps) ** 0.5:.2%}"
            divergences.append(float((base.exp() * (base - own)).sum(1).mean()))
            same = (base.argmax(1) == own.argmax(1)).float().mean()
            cells = name, rounding, size, f"{losses.mean().exp():.3f}", change, f"{divergences[-1]:.4f}", f"{same:.1%}"
            print(f"| {' | '.join(cells)} |", flush=True)
    return divergences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="one that no checkpoint was calibrated on")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--passages", type=int, default=10)
    parser.add_argument("--activations", nargs="+", default=["model"], help="for all checkpoints but the first")
    arguments = parser.parse_args()
    compare(arguments.text, arguments.models, arguments.passages, arguments.activations)


if __name__ == "__main__":
    main()
