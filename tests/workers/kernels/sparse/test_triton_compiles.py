"""The Triton kernels of sparse attention and hyper-connections compile ahead of time, at their models' real widths."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from bench.harness.sparse_configs import SPARSE_CONFIGS
from tests.workers.kernels.test_triton_compiles import OLD_TRITON, SHARED_BYTES

pytestmark = pytest.mark.slow

# A kernel has a variant for each kind of layer or head. No batch may add one.
SELECTING = {"find_tables": 1, "score_shares": 1, "merge_shares": 1}
LATENT = SELECTING | {"rotate_heads": 2, "attend_listed": 1, "fold_listed": 1}
COMPRESSED = SELECTING | {"rotate_heads": 7, "pool": 3, "attend_listed": 3, "fold_listed": 2, "route_by_roots": 2}
COMPRESSED |= {"project_streams": 2, "read_streams": 2, "write_streams": 2}
VARIANTS = {"DeepSeek-V3.2": LATENT, "GLM-5.2": LATENT, "DeepSeek-V4-Flash": COMPRESSED}


@pytest.mark.parametrize(
    ("model", "capability", "triton"),
    [
        *((model, 90, "current") for model in VARIANTS),
        *(
            (model, *target)
            for model in ("DeepSeek-V3.2", "DeepSeek-V4-Flash")
            for target in [(90, "3.6"), (89, "current")]
        ),
    ],
)
def test_one_kernel_serves_all_batches_and_none_spills(tmp_path, model, capability, triton):
    every_kind = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128]} if "V4" in model else {}
    (tmp_path / "config.json").write_text(json.dumps(SPARSE_CONFIGS[model] | every_kind))
    arguments = tmp_path, capability, SHARED_BYTES[capability]
    command = [sys.executable, "-m", "tests.workers.kernels.sparse.compile_ahead", *map(str, arguments)]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if triton == "3.6":
        assert OLD_TRITON.exists(), f"run 'make .venv/{OLD_TRITON.name}' first"
        env["PYTHONPATH"] = str(OLD_TRITON)
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    compiled = list(map(json.loads, result.stdout.splitlines()))
    assert Counter(kernel["name"] for kernel in compiled) == VARIANTS[model]
    for kernel in compiled:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        if kernel["name"] in ("score_shares", "attend_listed"):
            assert kernel["products"] == ["wgmma" if capability == 90 else "mma"], kernel
            assert kernel["pipelined"], kernel
        if capability == 90:
            assert not kernel["spilled_bytes"], kernel
