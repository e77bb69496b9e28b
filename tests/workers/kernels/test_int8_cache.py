"""Attention over an int8 cache, on every kernel set."""

import pytest
import torch

from moesaic.workers.kernels.formats import Heads
from tests.workers.kernels import oracle
from tests.workers.kernels.compiling import SHARED_BYTES, compiled_kernels
from tests.workers.kernels.operations import Latent, random_sequences, run_attention


@pytest.mark.parametrize(
    ("heads", "lengths"),
    [
        (Heads(4, 2, 64), [140, 16]),
        (Heads(7, 1, 22), [40, 3]),
        (Heads(3, 3, 80), [33]),
        (Heads(1, 1, 512), [5]),
        (Heads(4, 2, 24, window=21), [160]),
        (Latent(5, 38, 6), [70, 3]),
        (Latent(20, 64, 40), [9]),
    ],
    ids=str,
)
def test_attention_reads_each_entry_as_it_was_rounded(kernels, kernel_set, dtype, heads, lengths):
    is_narrowed = kernel_set.startswith(("amx", "triton")) or (isinstance(heads, Latent) and kernel_set != "reference")
    nudge = 1 + 2**-20 if kernel_set.startswith("amx") and isinstance(heads, Heads) else 1  # ties go away from zero

    def cached(part):
        return oracle.rounded(oracle.through_int8_cache(part) * nudge, dtype if is_narrowed else torch.float64)

    sequences = random_sequences(heads, lengths)
    actual = torch.cat(run_attention(kernels, heads, sequences, [0, 100, 101], int8=True))
    expected = torch.cat([oracle.attention(heads, own, dtype, cached) for own in sequences])
    rtol, atol = (2**-7, 4e-3) if dtype.itemsize == 2 else (1e-5, 1e-5)
    torch.testing.assert_close(actual, expected.to(dtype), rtol=rtol, atol=atol)


@pytest.mark.parametrize("heads", [Heads(2, 1, 40), Heads(1, 1, 8, window=70), Latent(1, 10, 4)], ids=str)
def test_a_position_has_the_same_bits_decoded_or_prefilled(with_threads, heads):
    sequences = random_sequences(heads, [70 if isinstance(heads, Latent) else 140, 5])  # past the end of a CPU's span
    prefilled = run_attention(with_threads(3), heads, sequences, [0], int8=True)[0]
    assert torch.equal(
        run_attention(with_threads(1), heads, sequences[:1], [0, 1, 17, 65, 128, 129], True)[0], prefilled
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_groups_of_any_size_keep_their_precision_and_a_nan_stays_one(kernels, dtype):
    """A sequence of one token gets that token's value."""
    values = torch.randn(5, 32) * torch.tensor([[0], [1e-3], [1], [1e4], [1]])
    values[4, 7] = torch.nan
    qkv = torch.cat([torch.zeros(2 * values.numel()), values.flatten()])[None]
    [out] = run_attention(kernels, Heads(1, 1, values.numel()), [qkv], [0], int8=True)
    out = out.view(values.shape).float()
    assert ((out - values).abs().amax(1) <= values.abs().amax(1) / 127)[:4].all()
    assert out[4, 7].isnan()


@pytest.mark.slow
def test_triton_compiles_it_for_an_h100(tmp_path):
    compiled = compiled_kernels("compile_int8_cache", tmp_path, {}, 90, "3.6")
    assert [kernel["products"] for kernel in compiled if kernel["name"] == "attend"] == [["wgmma"]] * 2
    for kernel in compiled:
        assert kernel["shared_bytes"] <= SHARED_BYTES[90], kernel
        assert not kernel["spilled_bytes"], kernel
