"""FP8 activations: the reference and the Triton kernels against the oracle, and a token's bits in any company."""

import pytest
import torch

from bench.harness.device import ON_GPU
from moesaic.protos.errors import ConfigError
from moesaic.workers.kernel_choice import available_kernels, load_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.interface import Quantized
from moesaic.workers.kernels.quantized import dequantize, to_fp8
from tests.support.triton import FromHost, triton_kernels
from tests.workers.kernels import oracle
from tests.workers.kernels.operations import (
    FP8,
    INT8,
    expert_table,
    random_experts,
    random_ids,
    relative_error,
    run_experts,
    uneven_rows,
)

# Blocks of 128, with a sum long enough to be cut; and one scale for each whole row.
BLOCKS = ExpertFormat(640, 128, Quantization(8, 128, True, shared=True), Quantization(8, 128, True, shared=True))
WHOLE_ROWS = ExpertFormat(384, 64, Quantization(8, 384, True), Quantization(8, 64, True))
FORMS = pytest.mark.parametrize("form", [FP8, BLOCKS, WHOLE_ROWS], ids=["short groups", "blocks", "whole rows"])
DTYPE = torch.bfloat16


@pytest.fixture(params=["reference", pytest.param("triton", marks=pytest.mark.slow)])
def rounding(request):
    torch.manual_seed(0)
    if request.param == "reference":
        return load_kernels("auto", DTYPE, 1, "fp8")
    if ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return FromHost(triton_kernels(DTYPE, "fp8"))


@pytest.mark.parametrize("group", [32, 128])
def test_rows_round_to_the_nearest_fp8_numbers(group):
    rows, form = uneven_rows(9, 384), Quantization(8, group, True)
    rows[0] = 0
    assert torch.equal(dequantize(to_fp8(rows, form), form, 384), oracle.through_fp8(rows, group).float())


@pytest.mark.slow
@pytest.mark.parametrize("group", [32, 128])
def test_triton_rounds_rows_to_the_same_bits_as_the_reference(group):
    rows, form = uneven_rows(40, 384), Quantization(8, group, True)
    rows[0] = 0
    used = 384 // 4 + 384 // group
    assert torch.equal(
        FromHost(triton_kernels(DTYPE, "fp8")).to_fp8(rows, form)[:, :used], to_fp8(rows, form)[:, :used]
    )


@FORMS
def test_a_dense_product_takes_fp8_rows_and_the_same_bits_in_any_batch(rounding, form):
    rows, [[words, *_]] = uneven_rows(140, form.width), random_experts(1, form, DTYPE)
    matrix = rounding.pack(words, None, 1, Quantized(form.width, form.gated))
    weights = oracle.weights_of(words, form.gated, form.width)
    together = rounding.linear(rows, matrix)
    error = relative_error(together, oracle.product(oracle.through_fp8(rows, form.gated.group), weights))
    assert error < (1e-3 if ON_GPU else 1e-6)  # a tensor core's FP8 sums have about 14 bits
    assert 1e-2 < relative_error(together, oracle.product(rows, weights)) < 1e-1
    for batch in (slice(0, 1), slice(130, 137)):
        assert torch.equal(rounding.linear(rows[batch], matrix), together[batch])


@FORMS
def test_experts_take_fp8_rows_and_the_same_bits_in_any_batch_or_rounded_elsewhere(rounding, form):
    experts = random_experts(3, form, DTYPE)
    table, rows, ids = expert_table(rounding, form, experts), uneven_rows(20, form.width), random_ids(20, 3, 2)
    together = run_experts(rounding, table, rows, ids)
    # One hidden element that rounds the other way is off by a sixteenth.
    assert relative_error(together, oracle.experts(form, experts, rows, ids, through=oracle.through_fp8)) < (
        0.04 if ON_GPU else 0.01
    )
    starts = [0, *(ids >= 0).sum(1).cumsum(0).tolist()]
    assert torch.equal(run_experts(rounding, table, rows[5:8], ids[5:8]), together[starts[5] : starts[8]])
    out = torch.empty_like(together)
    rounding.experts(to_fp8(rows, form.gated.of_fp8_rows), ids, table, out)
    assert torch.equal(out, together)


def test_rows_stay_as_they_are_for_other_weights(rounding):
    experts, rows, ids = random_experts(2, INT8, DTYPE), torch.randn(5, INT8.width).to(DTYPE), random_ids(5, 2, 2)
    actual = run_experts(rounding, expert_table(rounding, INT8, experts), rows, ids)
    assert relative_error(actual, oracle.experts(INT8, experts, rows, ids)) < 0.005


@pytest.mark.parametrize(("dtype", "activations"), [(torch.float16, "auto"), (DTYPE, "fp8")])
def test_what_the_native_kernels_lack_falls_back_to_the_reference_unless_one_is_named(dtype, activations):
    assert load_kernels("auto", dtype, 1, activations).name.startswith("reference")
    with pytest.raises(ConfigError, match=r"'portable' cannot run .* only the reference kernels can"):
        load_kernels("portable", dtype, 1, activations)
    assert load_kernels("auto", DTYPE, 1).name == available_kernels()[0]
