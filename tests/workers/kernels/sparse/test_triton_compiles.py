"""The Triton kernels of sparse attention and hyper-connections compile ahead of time, at their models' real widths."""

from collections import Counter

import pytest

from bench.harness.sparse_configs import SPARSE_CONFIGS
from moesaic.workers.kernels.hyper import triton_kernels
from moesaic.workers.kernels.sparse import gpu_attention, gpu_entries, gpu_selection
from tests.workers.kernels.compiling import SHARED_BYTES, compiled_kernels

pytestmark = pytest.mark.slow

MODULES = gpu_attention, gpu_entries, gpu_selection, triton_kernels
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
    every = compiled_kernels("compile_steps", tmp_path, SPARSE_CONFIGS[model] | every_kind, capability, triton)
    compiled = [kernel for kernel in every if any(hasattr(module, kernel["name"]) for module in MODULES)]
    assert Counter(kernel["name"] for kernel in compiled) == VARIANTS[model]
    for kernel in compiled:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        if kernel["name"] in ("score_shares", "attend_listed"):
            assert kernel["products"] == ["wgmma" if capability == 90 else "mma"], kernel
            assert kernel["pipelined"], kernel
        if capability == 90:
            assert not kernel["spilled_bytes"], kernel
