"""A token's bits depend neither on its company nor on the thread count."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Routing
from moesaic.workers.kernels.interface import Heads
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
