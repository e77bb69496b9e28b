"""Whatever decides the Triton kernels' bits is fixed, or is in the kernel set's name."""

from types import SimpleNamespace

import pytest
import torch
import triton

from moesaic.workers.kernel_choice import load_gpu_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Routing
from moesaic.workers.kernels.gpu import attention, products, rowwise
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.interface import Heads
from moesaic.workers.kernels.memory import CPU
from tests.workers.kernels.operations import (
    Latent,
    expert_table,
    random_experts,
    random_sequences,
    run_attention,
    run_experts,
)
from tests.workers.kernels.triton_kernels import KERNELS


@pytest.mark.parametrize("library", [triton, torch], ids=["triton", "torch"])
def test_two_versions_of_a_library_are_two_kernel_sets(monkeypatch, library):
    gpu = SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=227 << 10)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    before = load_gpu_kernels(torch.bfloat16).name
    monkeypatch.setattr(library, "__version__", "1.2.3")
    assert load_gpu_kernels(torch.bfloat16).name != before


def test_no_launch_leaves_it_to_triton_whether_to_fuse_a_multiply_and_an_add(monkeypatch):
    launches = set()

    class Launcher:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, grid):
            return lambda *arguments, **options: launches.add((self.name, options.get("enable_fp_fusion")))

    for module in (attention, products, rowwise):
        for name in set(KERNELS) & set(vars(module)):
            monkeypatch.setattr(module, name, Launcher(name))
    kernels, rows, form = TritonKernels("", torch.float32, CPU, 99 << 10), torch.ones(1, 8), ExpertFormat(8, 8)
    ids = torch.zeros(1, 1, dtype=torch.int32)
    kernels.add_norm(rows, rows, 1, rows[0], 0.1)
    kernels.norm_heads(rows, Heads(2, 1, 2), (), 0.1, 1)
    kernels.gate(rows, kernels.pack(rows), Routing(1))
    kernels.combine(rows, ids, rows[:, :1])
    run_experts(kernels, expert_table(kernels, form, random_experts(1, form, torch.float32)), rows, ids)
    for heads in (Heads(1, 1, 2), Latent(1, 2, 2)):
        run_attention(kernels, heads, random_sequences(heads, [531]), cuts=[0, 530])
    assert launches == {(name, False) for name in KERNELS}
