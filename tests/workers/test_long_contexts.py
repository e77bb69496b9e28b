"""Long contexts, which a decode step on a GPU shares out among many programs and a prefill does not."""

import random

import pytest
import torch

from bench.harness.bare_workers import new_job
from bench.harness.device import ON_GPU, device_kernels
from tests.support.families import write_family
from tests.support.runners import scored_tokens
from tests.workers.device_runs import device_runner, errors_against_transformers

pytestmark = pytest.mark.slow

CONTEXT_TOKENS, BATCH_TOKENS = (40_960, 4096) if ON_GPU else (2560, 512)
OUTPUT_TOKENS = 12
# The answer crosses a multiple of every size of block and span.
PROMPT = random.Random(0).choices(range(271), k=CONTEXT_TOKENS - OUTPUT_TOKENS // 2)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"], ids=["grouped", "latent"])
def test_decode_has_the_bits_of_prefill_and_both_are_near_transformers(tmp_path, model_type):
    folder = write_family(tmp_path, model_type, max_position_embeddings=CONTEXT_TOKENS + BATCH_TOKENS)
    settings = {"max_batch_tokens": BATCH_TOKENS, "max_running": 4, "kv_cache_bytes": CONTEXT_TOKENS * 4096}
    runner = device_runner(folder, device_kernels(torch.bfloat16), **settings)
    job = new_job(PROMPT, max_tokens=OUTPUT_TOKENS, temperature=1, seed=5, logprobs=1)
    [alone] = scored_tokens(runner, [job], BATCH_TOKENS)

    short = new_job(PROMPT[-9:], max_tokens=CONTEXT_TOKENS // BATCH_TOKENS + 2 * OUTPUT_TOKENS, logprobs=0)
    assert scored_tokens(runner, [short, job], BATCH_TOKENS - 7)[1] == alone

    tokens = PROMPT + [entry.token_id for entry in alone]
    [prefilled] = scored_tokens(runner, [new_job(tokens, max_tokens=1, logprobs=0, prompt_logprobs=1)], BATCH_TOKENS)
    assert prefilled[-OUTPUT_TOKENS - 1 : -1] == alone
    assert errors_against_transformers(folder, tokens, prefilled)[-256:].quantile(0.5) < 0.05
