"""A tiny Granite through the Triton kernels and the device's sampler."""

import random

import pytest
import torch

from bench.harness.bare_workers import new_job
from bench.harness.device import ON_GPU
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import reference_logprobs, write_granite
from tests.support.runners import assemble, scored_tokens
from tests.support.triton import HALF, triton_kernels

pytestmark = pytest.mark.slow

# The interpreter takes a second for a step, so it gets a shorter and narrower run of the same tests.
PROMPT_TOKENS, OUTPUT_TOKENS, COMPANY = (600, 20, 31) if ON_GPU else (19, 3, 1)
PROMPT = random.Random(0).choices(range(271), k=PROMPT_TOKENS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(write_granite(tmp_path_factory.mktemp("triton"), num_hidden_layers=2))


def test_triton_generates_the_tokens_of_transformers(model):
    job = new_job(PROMPT, max_tokens=OUTPUT_TOKENS, logprobs=0, prompt_logprobs=0)
    [entries] = scored_tokens(assemble(model, triton_kernels(torch.float32)), [job])
    tokens = [PROMPT[0], *(entry.token_id for entry in entries)]
    [expected] = reference_logprobs(model.folder, [tokens[:-1]])
    assert tokens == PROMPT + expected[-OUTPUT_TOKENS:].argmax(1).tolist()
    assert max(abs(entry.logprob - row[entry.token_id]) for entry, row in zip(entries, expected, strict=True)) < 1e-4


def test_triton_gives_the_same_bits_alone_in_company_and_prefilled(model):
    runner = assemble(model, triton_kernels(HALF), max_rows=1024)
    job = new_job(PROMPT, max_tokens=OUTPUT_TOKENS, temperature=1, top_p=0.9, seed=5, logprobs=3)
    [alone] = scored_tokens(runner, [job])

    others = [new_job(PROMPT[i + 1 : 2 * i + 4], max_tokens=OUTPUT_TOKENS, logprobs=7) for i in range(COMPANY)]
    assert scored_tokens(runner, [*others, job], batch_tokens=PROMPT_TOKENS - 6)[-1] == alone

    replay = new_job(PROMPT + [entry.token_id for entry in alone], max_tokens=1, logprobs=0, prompt_logprobs=3)
    assert scored_tokens(runner, [replay])[0][-OUTPUT_TOKENS - 1 : -1] == alone
