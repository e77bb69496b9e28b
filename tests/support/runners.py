"""A colocated model on given kernels, without a router."""

import torch

from bench.harness.bare_workers import new_job, run_steps
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.attention.sampling.gpu import sample_on_device
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import open_model

BLOCKS, MAX_RUNNING = 200, 32


def assemble(model, kernels, max_rows=512):
    decoder, experts = Decoder(model, kernels, model.spec.max_positions), LocalExperts(model, kernels, max_rows)
    cache = KvCache(decoder, BLOCKS, MAX_RUNNING)
    return ModelRunner(ForwardRunner(decoder, cache, experts), sample_on_device)


def scored_tokens(runner, jobs, batch_tokens=512):
    """For each job, the entries of its prompt and its answer. The jobs must ask for log-probabilities."""
    entries = [[] for _ in jobs]
    for step in run_steps(runner, jobs, batch_tokens):
        for index, output in step.items():
            entries[index] += [*output.prompt_scores, *output.tokens]
    return entries


def prompt_scores(folder, tokens):
    """The log-probability of each token after the first, in float32."""
    runner = assemble(open_model(folder), load_kernels("auto", torch.float32, 1))
    [entries] = scored_tokens(runner, [new_job(tokens, max_tokens=1, logprobs=0, prompt_logprobs=0)])
    return torch.tensor([entry.logprob for entry in entries[:-1]])
