"""A token's bits depend neither on its company nor on the thread count."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from bench.harness.device import ON_GPU
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Routing
from moesaic.workers.kernels.interface import Heads, Paging
from tests.workers.kernels.operations import (
    MIXED,
    MXFP4,
    NVFP4,
    UNGATED,
    Latent,
    expert_table,
    random_experts,
    random_ids,
    random_sequences,
    run_attention,
    run_experts,
)

BATCHES = [slice(0, 1), slice(5, 7), slice(1, 4), slice(9, 13), slice(2, 7), slice(3, 10), slice(50, 100)]


def test_products_norm_and_gate(with_threads, dtype):
    rows, weight, scales = torch.randn(100, 1027).to(dtype), torch.randn(83, 1027).to(dtype), torch.randn(1027)

    def run(kernels, batch):
        matrix = kernels.pack(weight)
        normed = kernels.add_norm(batch.float().clone(), batch.float(), 0.3, scales, 1e-6)
        return kernels.linear(batch, matrix), normed, *kernels.gate(batch / 32, matrix, Routing(5))

    together = run(with_threads(3), rows)
    for batch in BATCHES:
        for part, whole in zip(run(with_threads(1), rows[batch]), together, strict=True):
            assert torch.equal(part, whole[batch])


def test_the_reference_has_the_same_bits_on_a_new_thread():
    torch.manual_seed(0)
    kernels = load_kernels("reference", torch.float32, 1)
    rows, matrix = torch.randn(1, 150), kernels.pack(torch.randn(150, 150))
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(kernels.linear, rows, matrix).result(), kernels.linear(rows, matrix))


@pytest.mark.parametrize(
    "form",
    [ExpertFormat(150, 75), MIXED, MXFP4, UNGATED, NVFP4],
    ids=["plain", "quantized", "mxfp4", "ungated", "nvfp4"],
)
def test_experts(with_threads, dtype, form):
    kernels = with_threads(3)
    table = expert_table(kernels, form, random_experts(4, form, dtype))
    rows, ids = torch.randn(100, form.width).to(dtype), random_ids(100, 4, 2)
    together = run_experts(kernels, table, rows, ids)
    starts = [0, *(ids >= 0).sum(1).cumsum(0).tolist()]
    for batch in BATCHES:
        alone = run_experts(with_threads(1), table, rows[batch], ids[batch])
        assert torch.equal(alone, together[starts[batch.start] : starts[batch.stop]])


@pytest.mark.parametrize("heads", [Heads(2, 1, 40), Heads(1, 1, 8, window=70), Latent(1, 10, 4)], ids=str)
def test_a_position_has_the_same_bits_decoded_or_prefilled(with_threads, heads):
    sequences = random_sequences(heads, [530, 45])
    prefilled = run_attention(with_threads(3), heads, sequences, cuts=[0])[0]
    # Single tokens and chunks on both sides of the edges of blocks, tiles and spans.
    cuts = [0, 1, 9, 16, 17, 127, 128, 129, 505, 511, 512, 513, 521, 529]
    assert torch.equal(run_attention(with_threads(1), heads, sequences[:1], cuts)[0], prefilled)


@pytest.mark.parametrize("heads", [Heads(16, 8, 64), Heads(32, 4, 128), Latent(64, 96, 32)], ids=str)
def test_heads_have_the_same_bits_together_and_in_parts(kernels, heads):
    if kernels.name == "reference":
        pytest.skip("a request is not split by heads with these kernels")
    is_interpreted = kernels.name.startswith("triton") and not ON_GPU
    context, tokens = (40, 2) if is_interpreted else (700, 5)
    is_latent = isinstance(heads, Latent)
    block_shape = (BLOCK_TOKENS, heads.rank + heads.rotary) if is_latent else kernels.block_shape(heads)
    cache = torch.randn(blocks_for(context), *block_shape).to(kernels.dtype)
    widths = [(heads.heads, heads.rank), (heads.heads, heads.rotary)] if is_latent else [(heads.query_heads, heads.dim)]
    queries = [torch.randn(tokens, *own).to(kernels.dtype) for own in widths]

    def attend(part, parts):
        fields = [range(context - tokens, context), [0] * tokens, [0, tokens], [0], [range(len(cache))[::-1]]]
        paging = Paging(*(torch.tensor(np.array(field), dtype=torch.int32) for field in fields))
        own = [each.chunk(parts, dim=1)[part].contiguous() for each in queries]
        if is_latent:
            return kernels.attend_latent(*own, 0.1, paging, cache)
        fewer = Heads(heads.query_heads // parts, heads.kv_heads // parts, heads.dim)
        return kernels.attend(own[0].flatten(1), fewer, 0.1, *kernels.some_heads(paging, cache, part, parts))

    together = attend(0, 1)
    for parts in (4,) if is_interpreted else (2, 4):
        assert torch.equal(torch.cat([attend(part, parts) for part in range(parts)], dim=1), together)
