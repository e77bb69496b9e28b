"""Every Triton kernel compiles ahead of time, in bfloat16, at Qwen3-30B-A3B's widths."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from moesaic.workers.kernels.gpu import attention, products, rowwise

CONFIG = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "intermediate_size": 768,
    "attention_bias": True,
}
KERNELS = [
    name
    for module in (attention, products, rowwise)
    for name, value in vars(module).items()
    if hasattr(value, "run") and not name.startswith("_")
]


@pytest.mark.parametrize(("capability", "shared_bytes", "product"), [(80, 163 << 10, "mma"), (90, 227 << 10, "wgmma")])
def test_triton_compiles_one_kernel_for_all_batches(tmp_path, capability, shared_bytes, product):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    command = [sys.executable, "-m", "tests.workers.kernels.compile_ahead", tmp_path, capability, shared_bytes]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    compiled = list(map(json.loads, result.stdout.splitlines()))

    # The model has four dense matrices and two in an expert of each format. No batch may add a variant.
    assert Counter(kernel["name"] for kernel in compiled) == dict.fromkeys(KERNELS, 1) | {"linear": 4, "grouped": 6}
    for kernel in compiled:
        assert kernel["shared_bytes"] <= shared_bytes, kernel
        if kernel["name"] in ("linear", "grouped", "attend"):
            assert (kernel["products"], kernel["pipelined"]) == ([product], True), kernel
        if kernel["name"] != "attend":
            assert not kernel["spilled_bytes"], kernel
