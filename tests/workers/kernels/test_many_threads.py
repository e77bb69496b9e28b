"""The thread pool under ThreadSanitizer, and how finely one request's work is cut for 64 threads."""

import subprocess
from pathlib import Path

import pytest
import torch

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernel_choice import available_kernels, load_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Heads
from moesaic.workers.kernels.interface import Paging
from tests.workers.kernels.conftest import NATIVE
from tests.workers.kernels.operations import (
    Latent,
    expert_table,
    random_experts,
    random_sequences,
    run_attention,
    run_experts,
)

THREADS = 64
INPUTS = 64  # the number of tasks depends on a matrix's outputs only
PANEL_COLUMNS = {"amx": 64, "avx512_bf16": 64, "avx512": 64, "avx2": 16, "portable": 8}


@pytest.fixture(scope="module")
def pool_tests(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "tests"
    sources = [Path(__file__).parent / "native" / "pool.cpp", NATIVE / "pool.cpp"]
    flags = ["-std=c++17", "-O1", "-g1", "-pthread", "-fsanitize=thread", "-D_GLIBCXX_ASSERTIONS", "-I", NATIVE]
    subprocess.run(["c++", *flags, *sources, "-o", program], check=True)
    return program


@pytest.mark.slow
@pytest.mark.parametrize("name", ["each_task_runs_once", "sleeping_helpers_all_wake", "frozen_helpers_hold_nobody_up"])
def test_the_pool_passes_under_the_sanitizer(pool_tests, name):
    # GCC's sanitizers before version 14 fail at random on kernels that randomize addresses widely.
    result = subprocess.run(["setarch", "-R", pool_tests, name], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture(scope="module", params=PANEL_COLUMNS)
def many(request):
    if request.param not in available_kernels():
        pytest.skip(f"{request.param} does not run on this machine")
    torch.manual_seed(0)
    return load_kernels(request.param, torch.bfloat16, THREADS)


def count_tasks(many, run):
    """The tasks that `run` shares out, which must give the bits that one thread gives."""
    before = many.native.shared_tasks()
    result = run(many)
    tasks = many.native.shared_tasks() - before
    assert torch.equal(result, run(load_kernels(many.name, many.dtype, 1)))
    return tasks


def product_tasks(many, tokens, outputs):
    rows = torch.randn(tokens, INPUTS).bfloat16()
    matrix = many.pack(torch.randn(outputs, INPUTS).bfloat16())
    return count_tasks(many, lambda kernels: kernels.linear(rows, matrix))


@pytest.mark.parametrize(
    ("outputs", "tasks_by_panel"),
    [
        pytest.param(2048, {64: 32, 16: 64, 8: 64}, id="Granite's queries, keys and values, and Qwen3's output"),
        pytest.param(1024, {64: 16, 16: 64, 8: 64}, id="Granite's output"),
        pytest.param(5120, {64: 80, 16: 80, 8: 80}, id="Qwen3's queries, keys and values"),
        pytest.param(2112, {64: 33, 16: 66, 8: 66}, id="DeepSeek's latents"),
        pytest.param(7168, {64: 112, 16: 112, 8: 112}, id="DeepSeek's output"),
    ],
)
def test_one_token_has_a_task_for_each_thread_or_for_each_panel(many, outputs, tasks_by_panel):
    assert product_tasks(many, 1, outputs) == tasks_by_panel[PANEL_COLUMNS[many.name]]


def test_a_short_prompt_has_a_task_for_each_thread_in_a_narrow_product_and_in_its_staging(many):
    assert product_tasks(many, 128, 1024) == 2 * THREADS


@pytest.mark.parametrize(
    ("width", "inner"), [(1024, 512), (2048, 768), (7168, 2048)], ids=["Granite", "Qwen3", "DeepSeek"]
)
def test_both_products_of_one_tokens_experts_have_a_task_for_each_thread(many, width, inner):
    ids = torch.arange(8, dtype=torch.int32)[None]

    def tasks(form):
        table = expert_table(many, form, random_experts(1, form, many.dtype))
        table = type(table)(table.blobs, torch.zeros(8, dtype=torch.int32), form)
        rows = torch.randn(1, form.width).bfloat16()
        return count_tasks(many, lambda kernels: run_experts(kernels, table, rows, ids))

    # Each product is counted at its real width, beside a narrow one that has at most a task for each thread.
    assert tasks(ExpertFormat(INPUTS, inner)) >= 2 * THREADS
    assert tasks(ExpertFormat(width, INPUTS // 2)) >= 2 * THREADS


@pytest.mark.parametrize(
    ("heads", "tasks"),
    [(Heads(16, 8, 64), 16), (Heads(32, 4, 128), 32), (Heads(64, 8, 64, window=128), 64)],
    ids=["Granite", "Qwen3", "gpt-oss"],
)
def test_attention_has_a_task_for_each_head_in_decode_and_for_each_thread_in_prefill(many, heads, tasks):
    token, prompt = (random_sequences(heads, [length]) for length in (1, 8))
    assert count_tasks(many, lambda kernels: run_attention(kernels, heads, token, [0])[0]) == tasks
    assert count_tasks(many, lambda kernels: run_attention(kernels, heads, prompt, [0])[0]) >= THREADS
    longer = random_sequences(heads, [150])
    count_tasks(many, lambda kernels: run_attention(kernels, heads, longer, [0, 128, 147, 149])[0])


@pytest.mark.parametrize("heads", [Latent(128, 512, 64), Latent(5, 70, 6)], ids=["DeepSeek", "odd sizes"])
def test_latent_attention_has_a_task_for_each_thread_in_each_of_two_stages(many, heads):
    length = 300
    cache = torch.randn(blocks_for(length), BLOCK_TOKENS, heads.rank + heads.rotary).bfloat16()
    table = torch.randperm(len(cache), dtype=torch.int32)[None]
    position = torch.tensor([length - 1], dtype=torch.int32)
    paging = Paging(position, position, *(torch.tensor(own, dtype=torch.int32) for own in ([0, 1], [0])), table)
    queries = [torch.randn(1, heads.heads, width).bfloat16() for width in (heads.rank, heads.rotary)]
    tasks = count_tasks(many, lambda kernels: kernels.attend_latent(*queries, 0.05, paging, cache))
    assert tasks == 2 * THREADS if heads.heads == 128 else tasks >= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("int8", [False, True], ids=["plain", "int8"])
def test_latent_attention_in_stages_has_the_same_bits_for_several_tokens_and_sequences(many, dtype, int8):
    heads = Latent(3, 100, 6)
    sequences = random_sequences(heads, [200, 131])
    staged = load_kernels(many.name, dtype, THREADS)
    cuts = [0, 63, 64, 65, 120, 127, 130, 190, 199]
    whole = run_attention(load_kernels(many.name, dtype, 1), heads, sequences, [0], int8)
    assert all(map(torch.equal, run_attention(staged, heads, sequences, cuts, int8), whole))
