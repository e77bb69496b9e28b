"""Every Triton kernel compiles ahead of time, in bfloat16, at the widths of Qwen3-30B-A3B, DeepSeek-V3 and gpt-oss."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from bench.harness.random_weights import DEEPSEEK_V3_CONFIG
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
ONCE = dict.fromkeys(["add_norm", "attend", "fold_spans", "route", "group_pairs", "combine"], 1)
# A kernel has a variant for each shape of matrix, kind of layer and format. No batch may add one.
MODELS = {
    "qwen": (QWEN, ONCE | {"rope": 1, "norm_runs": 2, "linear": 4, "grouped": 6}),
    "deepseek": (
        DEEPSEEK,
        ONCE | {"add_norm": 2, "rope_latent": 1, "linear": 9, "grouped": 4, "group_pairs": 2, "combine": 2},
    ),
    "gpt-oss": (GPT_OSS, ONCE | {"rope": 1, "attend": 2, "linear": 4, "grouped": 2}),
}


def test_triton_has_no_kernel_that_these_models_leave_out():
    assert set(KERNELS) == {name for _, variants in MODELS.values() for name in variants}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("capability", "shared_bytes", "product"), [(80, 163 << 10, "mma"), (90, 227 << 10, "wgmma")])
def test_triton_compiles_one_kernel_for_all_batches(tmp_path, model, capability, shared_bytes, product):
    config, variants = MODELS[model]
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "tests.workers.kernels.compile_ahead", tmp_path, capability, shared_bytes]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    compiled = list(map(json.loads, result.stdout.splitlines()))

    assert Counter(kernel["name"] for kernel in compiled) == variants
    for kernel in compiled:
        assert kernel["shared_bytes"] <= shared_bytes, kernel
        if kernel["name"] in ("linear", "grouped", "attend"):
            is_latent = (model, kernel["name"]) == ("deepseek", "attend")  # whose tile is too short for wgmma
            assert (kernel["products"], kernel["pipelined"]) == (["mma" if is_latent else product], True), kernel
        if kernel["name"] != "attend":
            assert not kernel["spilled_bytes"], kernel
