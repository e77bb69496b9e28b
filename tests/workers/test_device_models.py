"""Whole latent-attention and FP8 models: on the GPU's kernels if there is a GPU, and on the CPU's if not."""

import functools
import random
from unittest import mock

import pytest
import torch

from bench.harness.bare_workers import new_job
from bench.harness.device import ON_GPU, device_kernels, lacks_fp8
from tests.support import families
from tests.support.runners import scored_tokens
from tests.workers.device_runs import device_runner, errors_against_transformers

pytestmark = pytest.mark.slow

PROMPT_TOKENS, OUTPUT_TOKENS, COMPANY = (400, 20, 31) if ON_GPU else (70, 5, 3)
PROMPT = random.Random(0).choices(range(271), k=PROMPT_TOKENS)
# Published FP8 checkpoints have blocks of 128, and widths that are multiples of it. The usual tiny ones have neither.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
WIDE |= {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 64}
CASES = [
    ("deepseek_v3", "model"),
    ("deepseek_v3 fp8", "model"),
    ("qwen3_moe fp8", "fp8"),
    ("deepseek_v3 fp8 wide", "fp8"),
]
# Of a log-probability. Rounding can change a token's experts, which puts a few tokens far off, so it is the median.
MEDIAN_ERRORS = {"model": 0.05, "fp8": 0.25}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @functools.cache
    def write(name):
        """Its folder, and one that transformers reads the same values from."""
        folder = tmp_path_factory.mktemp("family")
        plain = families.write_family(folder / "plain", name.split()[0], **WIDE if "wide" in name else {})
        with mock.patch.object(families, "FP8_BLOCK", [128, 128] if "wide" in name else families.FP8_BLOCK):
            return families.write_fp8(plain, folder / "fp8") if "fp8" in name else plain, plain

    return write


def half_kernels(activations):
    if activations == "fp8" and lacks_fp8():
        pytest.skip("FP8 activations need compute capability 8.9")
    kernels = device_kernels(torch.bfloat16, activations)
    assert kernels.rounds_to_fp8 == (activations == "fp8")
    return kernels


def errors(runner, plain):
    [entries] = scored_tokens(runner, [new_job(PROMPT, max_tokens=OUTPUT_TOKENS, logprobs=0, prompt_logprobs=0)])
    return errors_against_transformers(plain, PROMPT, entries)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v3 fp8", "qwen3_moe fp8"])
def test_it_matches_transformers_in_float32(checkpoints, name):
    folder, plain = checkpoints(name)
    assert errors(device_runner(folder, device_kernels(torch.float32, "model"), max_running=1), plain).max() < 2e-4


@pytest.mark.parametrize(("name", "activations"), CASES)
def test_in_bfloat16_it_is_near_transformers_and_has_the_same_bits_however_it_is_run(checkpoints, name, activations):
    folder, plain = checkpoints(name)
    kernels = half_kernels(activations)
    runner = device_runner(folder, kernels)
    assert errors(runner, plain).quantile(0.5) < MEDIAN_ERRORS[activations]

    job = new_job(PROMPT, max_tokens=OUTPUT_TOKENS, temperature=1, top_p=0.9, seed=5, logprobs=3)
    [alone] = scored_tokens(runner, [job])
    assert scored_tokens(device_runner(folder, kernels, cuda_graphs=False), [job]) == [alone]

    # They end one after another, so the job passes through graphs of many sizes.
    others = [new_job(PROMPT[i + 1 : 2 * i + 4], max_tokens=2 + i, logprobs=7) for i in range(COMPANY)]
    assert scored_tokens(runner, [*others, job], batch_tokens=PROMPT_TOKENS - 6)[-1] == alone

    prefilled = new_job(PROMPT + [entry.token_id for entry in alone], max_tokens=1, logprobs=0, prompt_logprobs=3)
    assert scored_tokens(runner, [prefilled])[0][-OUTPUT_TOKENS - 1 : -1] == alone
