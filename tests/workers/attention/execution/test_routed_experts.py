"""Each token's routed experts: those of transformers, however the token was computed or found in the cache."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from bench.harness.bare_workers import new_job, run_steps
from bench.harness.device import device_kernels
from tests.support.families import write_family
from tests.workers.device_runs import device_runner

PROMPT = random.Random(0).choices(range(271), k=53)


def answers(runner, jobs, batch_tokens):
    """Each job's tokens, and its routed experts."""
    tokens, ids = [[] for _ in jobs], [[] for _ in jobs]
    for step in run_steps(runner, jobs, batch_tokens):
        for index, output in step.items():
            tokens[index] += output.tokens
            if routed := output.routed_experts:
                ids[index] += np.frombuffer(routed.ids, "<u2").reshape(-1, routed.layers, routed.top_k).tolist()
    return tokens, ids


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_they_are_those_of_transformers_across_chunks_cache_hits_and_replays(tmp_path, family):
    folder, kernels = write_family(tmp_path, family), device_kernels(torch.float32)
    jobs = [new_job(PROMPT[:length], max_tokens=6, logprobs=1) for length in (40, 53, 53)]
    expected_tokens, _ = answers(device_runner(folder, kernels), jobs, 512)
    jobs[1].wants_routed_experts = jobs[2].wants_routed_experts = True  # the first fills the cache without asking
    jobs[2].resumption.routed = 45
    tokens, ids = answers(device_runner(folder, kernels, routed_experts=True), jobs, 23)
    assert tokens == expected_tokens
    assert (ids[0], ids[2]) == ([], ids[1][45:])

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    chosen = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda module, arguments: chosen.append(arguments[1]))
    model(torch.tensor([PROMPT + [token.token_id for token in tokens[1][:-1]]]))
    assert ids[1] == torch.stack(chosen, dim=1).tolist()
