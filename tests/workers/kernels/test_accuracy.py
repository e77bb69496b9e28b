"""Every kernel set against a float64 oracle, on shapes that fill no tile, panel, word or block."""

import pytest
import torch

from moesaic.protos.errors import ConfigError
from moesaic.workers.kernel_choice import available_kernels, load_kernels
from moesaic.workers.kernels.formats import Activation, ExpertFormat, Heads, Quantization, Routing
from moesaic.workers.kernels.interface import ABSENT, LATER, Quantized
from moesaic.workers.kernels.quantized import Pieces, join
from tests.workers.kernels import oracle
from tests.workers.kernels.operations import (
    FP8,
    FP8_BLOCKS,
    INT4,
    INT8,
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


def assert_close(actual, expected, dtype=torch.float32):
    """`dtype` is the one that the result must have."""
    # Two correct kernels may round a bfloat16 result, or one of its inputs, to neighbouring values.
    rtol, atol = (2**-7, 4e-3) if dtype.itemsize == 2 else (1e-5, 1e-5)
    torch.testing.assert_close(actual, expected.to(dtype), rtol=rtol, atol=atol)


def test_the_build_has_native_kernels_and_prefers_them():
    assert available_kernels()[-2:] == ["portable", "reference"]
    assert load_kernels("auto", torch.float32, 1).name == available_kernels()[0]


def test_a_kernel_set_that_cannot_run_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"'sve' does not run on this machine, which has .*reference"):
        load_kernels("sve", torch.float32, 1)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [(1, 1, 1), (1, 211, 77), (2, 97, 130), (5, 33, 9), (13, 130, 65), (150, 19, 1031), (3, 19, 1031)],
)
def test_linear(kernels, dtype, tokens, outputs, inputs):
    rows, bias = torch.randn(tokens, inputs).to(dtype), torch.randn(outputs)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    product = (rows.double() @ weight.double().T).float()
    assert_close(kernels.linear(rows, kernels.pack(weight)), product)
    assert_close(kernels.linear(rows, kernels.pack(weight, bias)), product + bias)


@pytest.mark.parametrize("tokens", [1, 13])
def test_linear_by_head_and_on_fp8(kernels, kernel_set, dtype, tokens):
    rows, stack = torch.randn(tokens, 3 * 21).to(dtype), (torch.randn(3 * 70, 21) / 5).to(dtype)
    expected = torch.einsum("thi,hoi->tho", rows.double().view(tokens, 3, 21), stack.double().view(3, 70, 21))
    assert_close(kernels.linear(rows, kernels.pack(stack, None, 3), True), expected.flatten(1), dtype)
    rows, [[words, *_]] = torch.randn(tokens, FP8.width).to(dtype), random_experts(1, FP8, dtype)
    values = oracle.weights_of(words, FP8.gated, FP8.width)
    values = values.to(dtype) if kernel_set.startswith(("amx", "avx512_bf16")) else values
    actual = kernels.linear(rows, kernels.pack(words, None, 1, Quantized(FP8.width, FP8.gated)))
    assert_close(actual, (rows.double() @ values.double().T).float())


@pytest.mark.parametrize("tokens", [1, 4, 32])
def test_every_fp8_number_is_exact_in_every_field(kernels, dtype, tokens):
    numbers = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)  # all but NaN
    levels = torch.stack([numbers.roll(7 * column) for column in range(32)], dim=1)
    words = join(
        Quantization(8, 32, floats=True), Pieces(levels.view(torch.int32), torch.full((len(levels), 1), 2**-3))
    )
    matrix = kernels.pack(words, None, 1, Quantized(32, Quantization(8, 32, floats=True)))
    for size in (1.0,) if dtype is torch.float16 else (2.0**-80, 1.0, 2.0**47):
        actual = torch.cat([kernels.linear(rows, matrix) for rows in (torch.eye(32) * size).to(dtype).split(tokens)])
        assert torch.equal(actual, levels.view(torch.float8_e4m3fn).float().T * size / 8)


@pytest.mark.parametrize(("lengths", "clip"), [((22, 22), 0), ((110, 22), 0.8), ((), 0.8)])
def test_norm_heads(kernels, lengths, clip):
    actual, weights = torch.randn(9, 7 * 22), list(map(torch.randn, lengths))
    expected = oracle.norm_heads(actual, Heads(5, 1, 22), weights, 0.1, clip)
    kernels.norm_heads(actual, Heads(5, 1, 22), tuple(weights), 0.1, clip)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3, normalizes=False),
        Routing(4, 6, 2, False, False, 16.0),
        Routing(5, 4, 2, True, True, 2.5),
        Routing(2, sigmoid=True, normalizes=False),
    ],
)
def test_routing(kernels, dtype, routing):
    rows, weight = torch.randn(9, 45).to(dtype), (torch.randn(24, 45) / 4).to(dtype)
    bias = torch.randn(24) / 2 - 2 if routing.sigmoid else None  # so negative that a group left out must not count as 0
    ids, weights = kernels.gate(rows, kernels.pack(weight), routing, bias)
    expected_ids, expected_weights = oracle.route(rows, weight, routing, bias)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights.float())


def test_lookup_returns_the_rows_that_were_packed(kernels, dtype):
    weight, ids = torch.randn(131, 37).to(dtype), torch.tensor([130, 0, 64, 17, 17], dtype=torch.int32)
    assert torch.equal(kernels.lookup(kernels.pack(weight), ids), weight[ids].float())


@pytest.mark.parametrize(("tokens", "width"), [(1, 3), (19, 133)])
def test_add_norm(kernels, dtype, tokens, width):
    residual, delta, weight = torch.randn(tokens, width), torch.randn(tokens, width), torch.randn(width)
    expected = residual.double() + 0.3 * delta.double()
    assert_close(kernels.add_norm(residual, delta, 0.3, weight, 0.01), oracle.rms_norm(expected, weight, 0.01), dtype)
    assert_close(residual, expected)


@pytest.mark.parametrize(
    ("heads", "lengths"),
    [
        (Heads(1, 1, 2), [1, 17]),
        (Heads(4, 2, 64), [270, 16]),
        (Heads(7, 1, 22), [131, 3, 40]),
        (Heads(3, 3, 80), [33]),
        (Heads(1, 1, 16), [531]),
        (Heads(2, 1, 256), [19]),
        (Heads(16, 1, 32, window=40), [150]),
        (Heads(4, 2, 24, window=21), [270, 7]),
        (Heads(1, 1, 8, window=150), [531]),
        (Latent(5, 38, 6), [131, 3]),
        (Latent(70, 16, 2), [9]),
        (Latent(1, 6, 4), [531]),
    ],
)
def test_rope_and_attention(kernels, dtype, heads, lengths):
    sequences = random_sequences(heads, lengths)
    actual = run_attention(kernels, heads, sequences, cuts=[0, 100, 200, 530])
    assert_close(torch.cat(actual), torch.cat([oracle.attention(heads, own, dtype) for own in sequences]), dtype)


def test_attention_follows_scores_that_rise_far_above_all_earlier_ones(kernels, dtype):
    heads = Heads(1, 1, 32)
    [qkv] = random_sequences(heads, [270])
    qkv[:, 15] = 8  # an element that rotates slowly
    qkv[:, 32 + 15] = (torch.arange(270) - 170) // 40 * 4
    [actual] = run_attention(kernels, heads, [qkv], cuts=[0])
    assert_close(actual, oracle.attention(heads, qkv, dtype), dtype)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 3), (70, 8), (5, 5)])
def test_gate(kernels, dtype, experts, top_k):
    rows, weight = torch.randn(21, 45).to(dtype), (torch.randn(experts, 45) / 4).to(dtype)
    weight[experts // 2] = weight[0]  # a tie goes to the lower id
    ids, weights = kernels.gate(rows, kernels.pack(weight), Routing(top_k))
    torch.testing.assert_close(weights, oracle.route(rows, weight, Routing(top_k))[1].float())
    logits = kernels.linear(rows, kernels.pack(weight))
    assert torch.equal(ids.long(), logits.sort(descending=True, stable=True).indices[:, :top_k])


@pytest.mark.parametrize(
    ("tokens", "form"),
    [
        (1, ExpertFormat(5, 3)),
        (3, ExpertFormat(70, 41)),
        (40, ExpertFormat(129, 100)),
        (260, ExpertFormat(1100, 7)),
        (4, INT4),
        (20, INT8),
        (130, MIXED),
        (3, FP8),
        (30, FP8),
        (2, MXFP4),
        (30, MXFP4),
        (9, ExpertFormat(37, 21, activation=Activation("gpt_oss", 0.5, 2), biased=True)),
        (9, ExpertFormat(37, 21, activation=Activation(limit=0.5))),
        (9, ExpertFormat(37, 21, activation=Activation("gelu_tanh"))),
        (9, ExpertFormat(37, 75, activation=Activation("relu2"), biased=True)),
        (2, UNGATED),
        (30, UNGATED),
        (3, NVFP4),
        (130, NVFP4),
        (3, FP8_BLOCKS),
        (30, FP8_BLOCKS),
    ],
)
def test_experts(kernels, kernel_set, dtype, tokens, form):
    experts = random_experts(5, form, dtype)
    rows, ids = torch.randn(tokens, form.width).to(dtype), random_ids(tokens, 5, 3)
    actual = run_experts(kernels, expert_table(kernels, form, experts), rows, ids)
    rounded_bits = (4, 8) if kernel_set.startswith(("amx", "avx512_bf16")) else (4,) if kernel_set == "triton" else ()
    assert_close(actual, oracle.experts(form, experts, rows, ids, rounded_bits), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", [INT4, INT8, NVFP4], ids=["int4", "int8", "nvfp4"])
def test_integer_weights_take_rows_of_any_size(kernels, kernel_set, dtype, form):
    experts, rows = random_experts(1, form, dtype), torch.randn(5, form.width)
    rows[0], rows[1], rows[2, 40], rows[3, :64], rows[4, 9] = 0, rows[1] / 8, 300, -(2 - 2**-7), torch.nan
    rows, ids = rows.to(dtype), torch.zeros(5, 1, dtype=torch.int32)
    actual = run_experts(kernels, expert_table(kernels, form, experts), rows, ids).double()
    expected = oracle.rounded(oracle.experts(form, experts, rows, ids), dtype)
    assert actual[4].isnan().all()
    assert ((actual - expected).norm(dim=1) <= expected.norm(dim=1) / 128)[:4].all()


def test_experts_left_for_later_keep_their_rows_and_change_no_others(kernels, dtype):
    form = ExpertFormat(9, 5)
    table, rows = expert_table(kernels, form, random_experts(3, form, dtype)), torch.randn(9, 9).to(dtype)
    ids = random_ids(9, 3, 2)
    whole = run_experts(kernels, table, rows, ids)
    table.slots[1], out = LATER, torch.full_like(whole, 7)
    kernels.experts(rows, ids, table, out)
    assert torch.equal(out, whole.masked_fill(ids[ids >= 0, None] == 1, 7))


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh", "relu2"])
def test_the_activation_survives_huge_inputs(kernels, dtype, kind):
    one = torch.ones(1, 1, dtype=dtype)
    rows = torch.tensor([[-1e4], [-95], [0], [95], [torch.finfo(dtype).max ** 0.25]]).to(dtype)
    form = ExpertFormat(1, 1, activation=Activation(kind))
    table = expert_table(kernels, form, [[one] * form.activation.matrices])
    out = run_experts(kernels, table, rows, torch.zeros(5, 1, dtype=torch.int32))
    assert_close(out, rows.relu() * rows, dtype)


def test_an_expert_that_is_not_held_never_passes_for_one_that_is(kernels, kernel_set, dtype):
    form = ExpertFormat(8, 8)
    table, rows = expert_table(kernels, form, random_experts(2, form, dtype)), torch.ones(1, 8, dtype=dtype)
    table.slots[1] = ABSENT
    if kernel_set == "triton":
        held, absent = run_experts(kernels, table, rows, torch.tensor([[0, 1]], dtype=torch.int32))
        assert (held.isfinite().all(), absent.isnan().all()) == (True, True)
        return
    for expert in (1, 2):
        with pytest.raises(ValueError, match=f"expert {expert} is not held here"):
            run_experts(kernels, table, rows, torch.tensor([[0, expert]], dtype=torch.int32))
    with pytest.raises(ValueError, match="1 pairs came for 2 outputs"):
        kernels.experts(rows, torch.tensor([[0, -1]], dtype=torch.int32), table, torch.empty(2, 8, dtype=dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nans_is_routed_to_different_experts_that_exist(kernels, dtype):
    ids, _ = kernels.gate(
        torch.full((1, 8), torch.nan, dtype=dtype), kernels.pack(torch.ones(5, 8, dtype=dtype)), Routing(3)
    )
    assert len(set(ids[0].tolist()) & set(range(5))) == 3


def test_combine(kernels, dtype):
    outputs, order, weights = torch.randn(33, 71).to(dtype), torch.randperm(33).int().view(11, 3), torch.rand(11, 3)
    assert torch.equal(kernels.combine(outputs, order, weights), oracle.combine(outputs, order, weights).float())
