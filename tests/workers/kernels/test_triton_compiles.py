"""Every Triton kernel compiles ahead of time, at the widths of Qwen3-30B-A3B, DeepSeek-V3 and gpt-oss."""

import json
from collections import Counter

import pytest

from bench.harness.random_weights import DEEPSEEK_V3_CONFIG
from tests.workers.kernels.compiling import SHARED_BYTES, compiled_kernels
from tests.workers.kernels.triton_kernels import KERNELS

pytestmark = pytest.mark.slow

QWEN = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "attention_bias": True,
}
DEEPSEEK = json.loads(DEEPSEEK_V3_CONFIG.read_text()) | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
GPT_OSS = QWEN | {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 2}
GPT_OSS |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_experts_per_tok": 4}
GPT_OSS |= {"max_position_embeddings": 131072, "quantization_config": {"quant_method": "mxfp4"}}
EXCHANGE = ["place_pairs", "write_requests", "put", "wait", "collect", "pick", "gather", "check", "scatter", "publish"]
ONCE = ["add_norm", "measure_tiles", "share_spans", "attend", "fold_spans", "route", "combine", *EXCHANGE]
ONCE = dict.fromkeys(ONCE, 1)
# A kernel has a variant for each shape of matrix, kind of layer and format. No batch may add one.
MODELS = {
    "qwen": (
        QWEN,
        ONCE
        | {"rope": 1, "norm_runs": 2, "linear": 4, "add_parts": 2, "grouped": 6, "group_pairs": 4, "order_rows": 1},
    ),
    "deepseek": (
        DEEPSEEK,
        ONCE
        | {"add_norm": 2, "rope_latent": 1, "linear": 9, "add_parts": 3, "grouped": 4, "group_pairs": 3, "combine": 2},
    ),
    "gpt-oss": (
        GPT_OSS,
        ONCE
        | {"rope": 1, "attend": 2, "measure_tiles": 2, "linear": 4, "add_parts": 2, "grouped": 2, "group_pairs": 2},
    ),
}
FP8_VARIANTS = {"to_fp8": 7}
# Only the two ends' signals cross from GPU to GPU, and a peer's memory is only ever read.
ATOMICS = dict.fromkeys(["put", "publish"], "release") | dict.fromkeys(["wait", "gather"], "acquire")


def test_triton_has_no_kernel_that_these_models_leave_out():
    assert {*KERNELS, *EXCHANGE} == {*FP8_VARIANTS, *(name for _, variants in MODELS.values() for name in variants)}


@pytest.mark.parametrize(
    ("model", "capability", "dtype", "triton"),
    [
        *((model, 90, "bfloat16", triton) for model in MODELS for triton in ("3.6", "current")),
        *((model, 80, "bfloat16", "current") for model in MODELS),
        ("deepseek", 89, "bfloat16", "3.6"),
        ("qwen", 90, "float16", "3.6"),
    ],
)
def test_triton_compiles_one_kernel_for_all_batches(tmp_path, model, capability, dtype, triton):
    config, variants = MODELS[model]
    compiled = compiled_kernels("compile_ahead", tmp_path, config, capability, triton, dtype)
    assert compiled[0]["triton"].startswith("3.6.") == (triton == "3.6")

    has_fp8 = model == "deepseek" and capability >= 89
    assert Counter(kernel["name"] for kernel in compiled) == variants | (FP8_VARIANTS if has_fp8 else {})
    for kernel in compiled:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        if kernel["name"] in ("linear", "grouped", "attend"):
            assert kernel["products"] == ["wgmma" if capability == 90 else "mma"], kernel
            assert kernel["pipelined"] or kernel["name"] == "linear", kernel  # whose sum may be a single step
        if kernel["name"] == "grouped":
            assert kernel["has_fp8_products"] == has_fp8, kernel
        if capability == 90 or kernel["name"] != "attend":
            assert not kernel["spilled_bytes"], kernel
        kinds = {"acquire": ["ld.global.sys.acquire.b64"], "release": ["atom.global.sys.release.exch.b64"], None: []}
        assert kernel["atomics"] == kinds[ATOMICS.get(kernel["name"])], kernel
