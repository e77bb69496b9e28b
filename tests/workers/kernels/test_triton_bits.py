"""Whatever decides the Triton kernels' bits is fixed, or is in the kernel set's name."""

from types import SimpleNamespace

import pytest
import torch
import triton

from moesaic.protos.errors import ConfigError
from moesaic.workers.kernel_choice import load_gpu_kernels, tiles_path
from moesaic.workers.kernels.formats import ExpertFormat, Routing
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.tiles import Attention, Gpu, Product, Tile, TileTable
from moesaic.workers.kernels.interface import Heads
from moesaic.workers.kernels.memory import CPU
from tests.workers.kernels.operations import (
    FP8,
    Latent,
    expert_table,
    random_experts,
    random_sequences,
    run_attention,
    run_experts,
)
from tests.workers.kernels.triton_kernels import KERNELS, MODULES


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(name="Some GPU", major=9, minor=0, shared_memory_per_block_optin=227 << 10)
    gpu.multi_processor_count = 132
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    return gpu


@pytest.mark.parametrize("library", [triton, torch], ids=["triton", "torch"])
def test_two_versions_of_a_library_are_two_kernel_sets(monkeypatch, gpu, library):
    before = load_gpu_kernels(torch.bfloat16).name
    monkeypatch.setattr(library, "__version__", "1.2.3")
    assert load_gpu_kernels(torch.bfloat16).name != before


def test_fp8_activations_are_the_default_where_the_gpu_has_them_and_are_another_kernel_set(gpu):
    gpu.major, gpu.minor = 8, 9
    auto, model = load_gpu_kernels(torch.bfloat16), load_gpu_kernels(torch.bfloat16, "model")
    assert (auto.rounds_to_fp8, model.rounds_to_fp8, load_gpu_kernels(torch.float32).rounds_to_fp8) == (
        True,
        False,
        False,
    )
    assert auto.name != model.name
    gpu.minor = 6
    assert not load_gpu_kernels(torch.bfloat16).rounds_to_fp8
    with pytest.raises(ConfigError, match=r"activations=fp8 needs compute capability 8\.9, and Some GPU has 8\.6"):
        load_gpu_kernels(torch.bfloat16, "fp8")


def test_the_kernels_read_this_gpus_tuned_tiles_and_only_what_changes_no_bit(gpu, cache_home):
    product, attention = Product(512, 512, 1, False, 2), Attention(128, 0, 2)
    usual = load_gpu_kernels(torch.bfloat16).tiles
    tuned = Tile(32, 32, 2, 2)
    TileTable(usual.gpu, {product.name: tuned, attention.name: tuned}).write(tiles_path(torch.bfloat16))
    tiles = load_gpu_kernels(torch.bfloat16).tiles
    assert (tiles.tile(product), tiles.tile(attention)) == (tuned, usual.tile(attention)._replace(stages=2))
    gpu.name = "Another GPU"
    assert load_gpu_kernels(torch.bfloat16).tiles.tile(product) == usual.tile(product)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 2, "tiles": {}}',
        '{"version": 1, "tiles": {"a": {"rows": 1}}}',
        '{"version": 1, "tiles": {"a": {"rows": 48, "columns": 64, "warps": 4, "stages": 2}}}',
    ],
)
def test_a_damaged_table_of_tiles_is_refused_by_name(gpu, cache_home, text):
    tiles_path(torch.bfloat16).parent.mkdir(parents=True)
    tiles_path(torch.bfloat16).write_text(text)
    with pytest.raises(ConfigError, match=r"some-gpu-triton-.*json is not a table of tiles"):
        load_gpu_kernels(torch.bfloat16)


def test_no_launch_leaves_it_to_triton_whether_to_fuse_a_multiply_and_an_add(monkeypatch):
    launches = set()

    class Launcher:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, grid):
            return lambda *arguments, **options: launches.add((self.name, options.get("enable_fp_fusion")))

    for module in MODULES:
        for name in set(KERNELS) & set(vars(module)):
            monkeypatch.setattr(module, name, Launcher(name))
    kernels = TritonKernels("", torch.float32, CPU, TileTable(Gpu(99 << 10, 132)), rounds_to_fp8=True)
    rows = torch.ones(1, 512)
    ids = torch.zeros(1, 1, dtype=torch.int32)
    kernels.add_norm(rows, rows, 1, rows[0], 0.1)
    kernels.norm_heads(rows, Heads(2, 1, 2), (), 0.1, 1)
    kernels.gate(rows, kernels.pack(rows), Routing(1))
    kernels.combine(rows, ids, rows[:, :1])
    for form in (FP8, ExpertFormat(32, 32, ordered=True)):
        table = expert_table(kernels, form, random_experts(1, form, torch.float32))
        run_experts(kernels, table, rows[:, : form.width], ids)
    for heads in (Heads(1, 1, 2), Latent(1, 2, 2)):
        run_attention(kernels, heads, random_sequences(heads, [531]), cuts=[0, 530])
    assert launches == {(name, False) for name in KERNELS}
