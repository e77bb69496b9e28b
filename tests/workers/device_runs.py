"""A colocated model on the device under test, put together as a worker does it, and transformers beside it."""

import warnings

import torch
from transformers import AutoModelForCausalLM

from bench.harness.bare_workers import attention_settings
from bench.harness.device import DEVICE
from moesaic.workers.attention.execution.build_runner import build_runner
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import open_model

_CHUNK_TOKENS = 2048  # transformers may hold the scores of a chunk against the whole context


def device_runner(folder, kernels, **changes):
    """Its decode steps are replayed: from CUDA graphs on a GPU, and from recordings with the CPU's native kernels."""
    model = open_model(folder)
    settings = attention_settings(max_model_len=model.spec.max_positions, **changes)
    decoder = Decoder(model, kernels, settings.max_model_len)
    return build_runner(decoder, LocalExperts(model, kernels, settings.max_batch_tokens), settings)


@torch.inference_mode()
def errors_against_transformers(folder, prompt, entries):
    """How far off the log-probability of each token after the first is. `entries` covers prompt and answer."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    model.to(DEVICE)
    tokens = torch.tensor([prompt[0], *(entry.token_id for entry in entries)], device=DEVICE)
    assert tokens[: len(prompt)].tolist() == prompt
    cache = None
    logits = []
    for chunk in tokens[:-1].split(_CHUNK_TOKENS):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older versions know only this keyword
            output = model(chunk[None], past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits[0])
    expected = torch.cat(logits).log_softmax(1).gather(1, tokens[1:, None])[:, 0].cpu()
    return (torch.tensor([entry.logprob for entry in entries]) - expected).abs()
