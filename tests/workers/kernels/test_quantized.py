"""Dense products with quantized matrices: every type of scale, NVFP4, rounded weights, and matrices in parts."""

from dataclasses import replace

import pytest
import torch

from bench.harness.random_weights import random_expert, random_matrix
from moesaic.workers.kernels.formats import MXFP4, NVFP4, ExpertFormat, Quantization, common_form
from moesaic.workers.kernels.interface import Matrix, Quantized
from moesaic.workers.kernels.quantized import Pieces, dequantize, join, pack_levels, take_apart
from moesaic.workers.kernels.transposed.reference import Transposed
from tests.workers.kernels import oracle
from tests.workers.kernels.operations import expert_table, random_ids, run_experts

INT4 = Quantization(4, 32, scales="float16", zeros=True)
INT8 = Quantization(8, 32, scales="bfloat16")
FP8 = Quantization(8, 32, floats=True, shared=True)
INPUTS = 288  # its last word of scales is not full, and neither is a GPU's last step


def packed(kernels, words, form, inputs=INPUTS):
    return kernels.pack(words, None, 1, Quantized(inputs, form))


def test_every_nvfp4_level_and_scale_is_exact_in_every_place(kernels, dtype):
    scales = torch.stack([torch.arange(127, dtype=torch.uint8).roll(17 * group) for group in range(6)], dim=1)
    levels = (torch.arange(127)[:, None] + 3 * torch.arange(96)) % 16
    words = join(NVFP4, Pieces(pack_levels(levels, 4), scales.view(torch.float8_e4m3fn), None, torch.tensor(2.0**-7)))
    matrix, rows = packed(kernels, words, NVFP4, 96), torch.eye(96, dtype=dtype)
    expected = oracle.weights_of(words, NVFP4, 96).T.float()
    assert torch.equal(kernels.linear(rows, matrix), expected)
    assert torch.equal(kernels.linear(rows[77:80], matrix), expected[77:80])


def test_an_nvfp4_product_has_the_same_bits_in_any_batch(kernels, dtype):
    words = random_matrix(70, INPUTS, NVFP4, dtype)
    rows = (torch.randn(55, INPUTS) * 1024).round().div(1024).to(dtype)  # which fixed point holds exactly
    matrix = packed(kernels, words, NVFP4)
    together = kernels.linear(rows, matrix)
    expected = oracle.product(rows, oracle.weights_of(words, NVFP4, INPUTS)).float()
    torch.testing.assert_close(together, expected, rtol=0, atol=1e-5)
    for count in (1, 4, 5, 13):
        assert torch.equal(kernels.linear(rows[-count:], matrix), together[-count:])


def test_every_float16_scale_is_exact(kernels, dtype):
    codes = torch.arange(0, 0x4000, 61, dtype=torch.int16)  # the subnormal ones too
    scales = torch.stack([codes.view(torch.float16), -codes.view(torch.float16)], dim=1)
    words = join(INT4, Pieces(pack_levels(torch.full((len(codes), 64), 9), 4), scales))
    actual = kernels.linear(torch.eye(64, dtype=dtype)[::32].contiguous(), packed(kernels, words, INT4, 64))
    assert torch.equal(actual.to(dtype), scales.T.to(dtype))


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_matrix_in_rounded_parts_has_the_bits_of_a_plain_one(kernels, dtype, tokens):
    forms = [form._replace(rounded=True) for form in (INT4, INT8, FP8, MXFP4)]
    stored = [random_matrix(48, INPUTS, form, dtype) for form in forms]
    plain, rows = random_matrix(5, INPUTS, None, dtype), torch.randn(tokens, INPUTS).to(dtype)
    parts = [packed(kernels, words, form) for words, form in zip(stored, forms, strict=True)]
    values = [dequantize(words, form, INPUTS).to(dtype) for words, form in zip(stored, forms, strict=True)]
    whole = kernels.pack(torch.cat([*values, plain]))
    actual, expected = kernels.linear(rows, Matrix.stack([*parts, kernels.pack(plain)])), kernels.linear(rows, whole)
    if kernels.name == "reference":  # torch picks its order of summation by the number of outputs
        expected = torch.cat([kernels.linear(rows, kernels.pack(own)) for own in (*values, plain)], dim=1)
    assert torch.equal(actual, expected)


def test_an_expert_with_a_plain_matrix_has_the_bits_of_a_plain_expert(kernels, dtype):
    form = ExpertFormat(96, 40, INT4._replace(rounded=True), None)
    gate, up = (random_matrix(40, 96, form.gated, dtype) for _ in range(2))
    down, rows, ids = random_matrix(96, 40, None, dtype), torch.randn(9, 96).to(dtype), random_ids(9, 1, 1)
    values = [dequantize(own, form.gated, 96).to(dtype) for own in (gate, up)]
    expected = run_experts(kernels, expert_table(kernels, ExpertFormat(96, 40), [[*values, down]]), rows, ids)
    assert torch.equal(run_experts(kernels, expert_table(kernels, form, [[gate, up, down]]), rows, ids), expected)


@pytest.mark.parametrize("form", [FP8, NVFP4, INT4._replace(rounded=True)], ids=lambda form: form.name)
def test_each_head_of_a_quantized_matrix_has_the_bits_of_its_own_matrix(kernels, dtype, form):
    heads = [random_matrix(48, 96, form, dtype) for _ in range(3)]
    rows = torch.randn(5, 3 * 96).to(dtype)
    pairs = zip(rows.chunk(3, dim=1), heads, strict=True)
    expected = [kernels.linear(own.contiguous(), packed(kernels, words, form, 96)) for own, words in pairs]
    actual = kernels.linear(rows, kernels.pack(torch.cat(heads), None, 3, Quantized(96, form)))
    assert torch.equal(actual, torch.cat(expected, dim=1))


@pytest.mark.parametrize(
    ("form", "head_rows", "tokens", "is_shuffled"),
    [
        (NVFP4, 48, 1, False),
        (MXFP4, 7, 3, False),
        (INT4, 70, 100, True),
        (INT8._replace(zeros=True), 33, 17, False),
        (FP8._replace(group=96, shared=False), 32, 2, False),
    ],
)
def test_a_packed_transpose_has_the_bits_of_a_plain_one(kernels, dtype, form, head_rows, tokens, is_shuffled):
    words, rows = random_matrix(3 * head_rows, 96, form, dtype), torch.randn(tokens, 3 * head_rows).to(dtype)
    order = torch.randperm(96, dtype=torch.int32) if is_shuffled else None
    values = dequantize(words, form, 96).to(dtype)
    values = values[:, order.argsort()] if is_shuffled else values
    plain = kernels.pack(values.view(3, head_rows, 96).mT.flatten(0, 1).contiguous(), None, 3)
    operations = kernels.extension(Transposed)
    actual = operations.linear(rows, operations.pack(words, 3, Quantized(96, form), order))
    assert torch.equal(actual, kernels.linear(rows, plain, True))


def test_a_matrix_with_an_order_takes_each_heads_elements_in_that_order(kernels, dtype):
    form = INT4._replace(rounded=True)
    matrix = kernels.pack(random_matrix(2 * 40, 96, form, dtype), None, 2, Quantized(96, form))
    rows, order = torch.randn(11, 2, 96).to(dtype), torch.randperm(96, dtype=torch.int32)
    expected = kernels.linear(rows[..., order].flatten(1), matrix)
    assert torch.equal(kernels.linear(rows.flatten(1), replace(matrix, order=order.to(matrix.data.device))), expected)


@pytest.mark.parametrize("biased", [False, True])
def test_each_expert_takes_a_rows_elements_in_its_own_order(kernels, dtype, biased):
    form = ExpertFormat(96, 64, INT4, INT4, biased=biased, ordered=True)
    experts = [random_expert(form, dtype) for _ in range(3)]
    rows, ids = torch.randn(30, 96).to(dtype), random_ids(30, 3, 2)
    actual = run_experts(kernels, expert_table(kernels, form, experts), rows, ids)
    for expert, (gate, up, down, order, *biases) in enumerate(experts):
        table = expert_table(kernels, replace(form, ordered=False), [[gate, up, down, *biases]])
        own = rows[(ids == expert).any(1)][:, order].contiguous()
        expected = run_experts(kernels, table, own, torch.zeros(len(own), 1, dtype=torch.int32))
        assert torch.equal(actual[ids[ids >= 0] == expert], expected)


def test_a_common_form_holds_both_matrices_without_loss():
    forms = INT4, Quantization(4, 32, scales="bfloat16")
    common = common_form(forms)
    for form in forms:
        words = random_matrix(8, 96, form, torch.float32)
        widened = join(common, take_apart(words, form, 96))
        assert torch.equal(dequantize(widened, common, 96), dequantize(words, form, 96))
    assert (common_form([INT4, INT8]), common_form([INT4, None])) == (None, None)


def test_picked_rows_share_scales_only_in_whole_runs():
    kept = range(32, 64), (*range(48, 64), *reversed(range(16)))
    broken = range(8, 40), range(24), range(0, 64, 2), (*range(15), 16)
    assert [FP8.shared_if(rows).shared for rows in (*kept, *broken)] == [True] * 2 + [False] * 4
