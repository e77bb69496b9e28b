"""Int8 activations: every set of integer leaves against the oracle, and a token's bits in any company."""

import ctypes
import functools
from dataclasses import replace

import pytest
import torch

from bench.harness.random_weights import random_matrix
from moesaic.workers.kernel_choice import available_kernels, load_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.interface import Quantized
from moesaic.workers.kernels.quantized import Pieces, join, pack_levels
from tests.workers.kernels import oracle
from tests.workers.kernels.operations import (
    FP8,
    INT4,
    INT8,
    MIXED,
    NVFP4,
    UNGATED,
    expert_table,
    random_experts,
    random_ids,
    relative_error,
    run_experts,
    uneven_rows,
)

_native = pytest.importorskip("moesaic.workers.kernels._native")
CpuKernels = pytest.importorskip("moesaic.workers.kernels.cpu").CpuKernels

# A kernel set, and which of its integer leaves: the first have VNNI if this processor does.
SETS = [(name, index) for name, leaves in _native.integer_leaves().items() for index in range(len(leaves))]
EMULATED = pytest.param(("amx_emulated", 0), marks=[pytest.mark.slow, pytest.mark.timeout(900)])
INPUTS = 768
FORMS = [Quantization(bits, group, scales="bfloat16") for bits in (4, 8) for group in (32, 96, 192, 128, INPUTS)]
FORMS += [Quantization(4, 32, zeros=True, rounded=True), Quantization(4, 128, False, "float16", True)]
FORMS += [Quantization(8, 128, zeros=True)]
# On both sides of the sizes at which the leaves change their method.
BATCHES = [slice(0, 1), slice(5, 7), slice(9, 13), slice(2, 7), slice(3, 10), slice(4, 20), slice(1, 18), slice(9, 74)]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def row_dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[*SETS, ("reference", 0), EMULATED], ids=str)
def rounding(request, row_dtype):
    """A function from a thread count to a kernel set that rounds rows to int8."""
    name, index = request.param
    if name == "reference":
        return lambda threads: load_kernels(name, row_dtype, threads, "int8")
    if name == "amx_emulated":
        leaves = request.getfixturevalue("emulated_leaves")[name]
        integers = ctypes.addressof(ctypes.c_char.in_dll(request.getfixturevalue("emulation"), "moesaic_integer_amx"))
    else:
        leaves, integers = _native.instruction_sets()[name], _native.integer_leaves()[name][index]
    return functools.partial(CpuKernels, name, leaves, row_dtype, integer_leaves=integers)


def product(kernels, rows, words, form):
    return kernels.linear(rows, kernels.pack(words, None, 1, Quantized(rows.shape[1], form)))


def test_a_dense_product_takes_int8_rows_and_has_the_same_bits_in_any_batch(rounding, row_dtype):
    many_threads, one_thread = rounding(3), rounding(1)
    for form in FORMS:
        rows, words = uneven_rows(140, INPUTS, row_dtype), random_matrix(70, INPUTS, form, row_dtype)
        weights = oracle.weights_of(words, form, INPUTS)
        together = product(many_threads, rows, words, form)
        assert relative_error(together, oracle.product(oracle.through_int8(rows, form.group), weights)) < 1e-6, form
        assert 1e-3 < relative_error(together, oracle.product(rows, weights)) < 3e-2, form
        for batch in BATCHES:
            assert torch.equal(product(one_thread, rows[batch], words, form), together[batch]), (form, batch)


def test_the_largest_sums_do_not_overflow(rounding, row_dtype):
    kernels = rounding(1)
    for bits, level, zero in ((4, 15, 0), (4, 0, 15), (8, 255, 0), (8, 0, 255), (8, 0, None), (8, 255, None)):
        form = Quantization(bits, 128, zeros=zero is not None)
        zeros = None if zero is None else torch.full((3, 2), zero)
        words = join(form, Pieces(pack_levels(torch.full((3, 256), level), bits), torch.ones(3, 2), zeros))
        rows = torch.tensor([127, -127], dtype=row_dtype).repeat(10)[:, None].repeat(1, 256)
        expected = oracle.product(rows, oracle.weights_of(words, form, 256)).float()
        for count in (2, 20):
            assert torch.equal(product(kernels, rows[:count], words, form), expected[:count])


def test_a_row_of_zeros_gives_zeros_and_one_that_is_not_finite_spoils_only_itself(rounding, row_dtype):
    kernels, form = rounding(1), FORMS[0]
    rows, words = uneven_rows(20, 128, row_dtype), random_matrix(70, 128, form, row_dtype)
    clean = product(kernels, rows, words, form)
    rows[0], rows[1, 40], rows[2, 99] = 0, torch.nan, torch.inf
    spoilt = product(kernels, rows, words, form)
    assert not spoilt[0].any()
    assert not spoilt[1:3].isfinite().any()
    assert torch.equal(spoilt[3:], clean[3:])


@pytest.mark.parametrize(
    "form",
    [INT4, INT8, MIXED, UNGATED, ExpertFormat(256, 128, FORMS[3], FORMS[8], biased=True)],
    ids=["int4", "int8", "mixed", "ungated", "biased"],
)
def test_experts_take_int8_rows_and_have_the_same_bits_in_any_batch(rounding, row_dtype, form):
    kernels, experts = rounding(3), random_experts(4, form, row_dtype)
    table = expert_table(kernels, form, experts)
    rows, ids = torch.randn(100, form.width).to(row_dtype), random_ids(100, 4, 2)
    together = run_experts(kernels, table, rows, ids)
    expected = oracle.experts(form, experts, rows, ids, through=oracle.through_int8)
    # A hidden element that lies on the edge between two levels may go to either, so single rows differ by more.
    assert (together == expected.to(row_dtype)).float().mean() > 0.9 or (together - expected).abs().median() < 1e-6
    assert relative_error(together, expected) < 2e-2
    starts = [0, *(ids >= 0).sum(1).cumsum(0).tolist()]
    for batch in BATCHES:
        alone = run_experts(rounding(1), table, rows[batch], ids[batch])
        assert torch.equal(alone, together[starts[batch.start] : starts[batch.stop]])


def test_rows_are_put_in_an_experts_order_before_they_are_rounded(rounding, row_dtype):
    kernels, form = rounding(2), replace(INT4, ordered=True)
    [[*matrices, order]] = experts = random_experts(1, form, row_dtype)
    rows, ids = uneven_rows(9, form.width, row_dtype), torch.zeros(9, 1, dtype=torch.int32)
    expected = run_experts(kernels, expert_table(kernels, INT4, [matrices]), rows[:, order].contiguous(), ids)
    assert torch.equal(run_experts(kernels, expert_table(kernels, form, experts), rows, ids), expected)


@pytest.mark.parametrize("name", available_kernels())
def test_only_integer_matrices_are_affected_and_the_kernel_set_has_another_name(name):
    plain, rounding = (load_kernels(name, torch.bfloat16, 1, own) for own in ("auto", "int8"))
    assert (plain.name, rounding.name) == (name, f"{name} (int8 activations)")
    for form in (FP8, NVFP4, ExpertFormat(64, 32), INT4):
        table = expert_table(plain, form, random_experts(2, form, torch.bfloat16))
        rows, ids = torch.randn(20, form.width).bfloat16(), random_ids(20, 2, 2)
        assert torch.equal(*(run_experts(own, table, rows, ids) for own in (plain, rounding))) == (form is not INT4)


def test_all_x86_leaves_give_the_same_products(row_dtype):
    leaves, integers = _native.instruction_sets(), _native.integer_leaves()
    sets = [CpuKernels(name, leaves[name], row_dtype, 1, integers[name][i]) for name, i in SETS if name != "portable"]
    if len(sets) < 2:
        pytest.skip("this processor has at most one")
    for form in FORMS:
        rows, words = uneven_rows(40, INPUTS, row_dtype), random_matrix(70, INPUTS, form, row_dtype)
        first, *others = (product(kernels, rows, words, form) for kernels in sets)
        assert all(torch.equal(own, first) for own in others)
