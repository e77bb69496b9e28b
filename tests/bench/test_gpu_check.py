"""The parts of `make gpu-check`, rehearsed on the CPU at toy sizes."""

import functools
import math
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import GraniteMoeForCausalLM

from bench.gpu import attention, decode, experts, links, tiers
from bench.gpu.findings import FILE_VARIABLE, MISSED_STATUS, read_findings
from bench.gpu.parts import PARTS
from bench.harness import device
from bench.harness.device import ON_GPU, device_kernels
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.experts.store.tiered import TieredExperts
from moesaic.workers.kernels.cpu import CpuKernels
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import Heads

pytestmark = pytest.mark.skipif(ON_GPU, reason="with a GPU, run make gpu-check itself")
EXPERT_BYTES = 3 * 32 * 32 * 2  # at the toy size


class Clock:
    """Only the calls that are charged for take time, so every figure of a part is known beforehand."""

    def __init__(self, monkeypatch, capsys):
        self._now_s, self._monkeypatch, self._capsys = 0.0, monkeypatch, capsys
        for module in (device, decode):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self._now_s))

    def charge(self, owner, name, microseconds):
        original = getattr(owner, name)

        @functools.wraps(original)
        def charged(*arguments, **options):
            self._now_s += microseconds(*arguments) / 1e6
            return original(*arguments, **options)

        self._monkeypatch.setattr(owner, name, charged)

    def figures(self, part, *patterns):
        """For each pattern, the numbers that the part printed."""
        part()
        output = self._capsys.readouterr().out
        return [[tuple(map(float, line.groups())) for line in re.finditer(own, output)] for own in patterns]


@pytest.fixture
def clock(monkeypatch, capsys, cache_home):
    torch.manual_seed(0)
    return Clock(monkeypatch, capsys)


@pytest.fixture
def findings(monkeypatch, tmp_path):
    monkeypatch.setenv(FILE_VARIABLE, str(tmp_path / "findings"))
    return tmp_path / "findings"


def test_the_links_part_times_one_call_of_each_size(clock):
    clock.charge(RemoteExperts, "dispatch", lambda experts, layer, rows, *_: 3 * len(rows))
    clock.charge(RemoteExperts, "receive", lambda *_: 100)
    [calls] = clock.figures(links.main, r"(\d+) rows of width 32: +(\d+) us")
    assert calls == [(1, 103), (32, 196), (1024, 3172)]


def test_the_experts_part_holds_a_layers_time_against_its_bytes_or_its_arithmetic(clock, monkeypatch):
    monkeypatch.setattr(experts, "bytes_per_s", lambda: EXPERT_BYTES / 10e-6)  # 10 us to read an expert
    monkeypatch.setattr(experts, "flops_per_s", lambda: EXPERT_BYTES / 0.5e-6)  # 0.5 us for a row in one
    monkeypatch.setattr(experts, "fp8_flops_per_s", lambda: EXPERT_BYTES / 0.25e-6)
    monkeypatch.setattr(experts, "DECODE_TOKENS", (1, 32))  # which use two experts, and all eight
    clock.charge(CpuKernels, "experts", lambda *_: 100)
    clock.charge(torch, "_grouped_mm", lambda *_: 70)
    line = r"(\d+) tokens +([\d.]+) us, +(\d+)% of the {}; torch._grouped_mm +([\d.]+) us"
    decodes, prefills = clock.figures(experts.main, line.format("bandwidth"), line.format("rate"))
    assert decodes[:4] == [(1, 100, 20, 140), (32, 100, 80, 140)] * 2
    assert decodes[4:] == [(1, 100, 11, 140), (32, 100, 45, 140)] * 2  # an FP8 row has 36 bytes with its scale, not 64
    assert prefills == [(64, 100, 64, 140)] * 2 + [(64, 100, 32, 140)] * 2


def test_the_tiers_part_counts_the_bytes_that_a_step_streams(clock, monkeypatch):
    slot_bytes = device_kernels(torch.bfloat16).expert_bytes(ExpertFormat(32, 32))  # with its padding
    clock.charge(TieredExperts, "run", lambda *_: slot_bytes / 2000)  # two layers: 1 GB/s for each expert
    clock.charge(
        torch.Tensor, "copy_", lambda target, *_: slot_bytes / 5000 if target.shape == (8 * slot_bytes,) else 0
    )
    clock.charge(CpuKernels, "experts", lambda kernels, rows, *_: len(rows) * (len(rows) < 256))
    [(streamed, copied)], layers = clock.figures(
        tiers.main, r"streams ([\d.]+) GB/s; a copy ([\d.]+)", r"(\d+) tokens +([\d.]+) us a layer"
    )
    assert 12 <= streamed <= 16  # four of the sixteen are in HBM
    assert (copied, layers) == (40, [(1, 1), (32, 32), (64, 64)] * 3)


def test_the_decode_part_leaves_the_prefill_out_and_counts_what_a_step_reads(clock, monkeypatch):
    matrices = 2 * (32 + 16 + 16 + 32 + 8) * 32 + 256 * 32  # two layers' attention and gate, and the head
    block = math.prod(device_kernels(torch.bfloat16).block_shape(Heads(4, 2, 8)))
    cache = 2 * block * 136 / BLOCK_TOKENS  # in the middle of the answer
    step_bytes = 2 * (matrices + cache) + 4 * EXPERT_BYTES
    monkeypatch.setattr(decode, "bytes_per_s", lambda: step_bytes / 1e-3)
    clock.charge(ModelRunner, "run", lambda runner, plan: 2000 if plan.chunks[0].start else 1e6)
    clock.charge(GraniteMoeForCausalLM, "forward", lambda *_: 5000)
    (alone, batch), theirs = clock.figures(
        lambda: decode.main(["granite"]), r"C=(\d+) +Moesaic +([\d.]+) ms a step, (\d+)%", r"transformers +([\d.]+) ms"
    )
    assert (alone, batch[:2], theirs) == ((1, 2, 50), (32, 2), [(5,), (5,)])


def test_the_attention_part_counts_only_the_keys_that_a_token_sees(clock, findings, monkeypatch):
    monkeypatch.setattr(attention, "flops_per_s", lambda: 1e12)
    clock.charge(CpuKernels, "attend_latent", lambda *_: 100)
    attention.main()
    rates = {figure["name"]: figure["value"] for figure in read_findings(findings, "figures")}
    key_tflops = 2 * 4 * (40 + 32) / 100e-6 / 1e12
    assert rates["the rate of 32 x 1 tokens"] == pytest.approx(32 * 64 * key_tflops)
    assert rates["the rate of 1 x 32 tokens"] == pytest.approx(sum(range(33, 65)) * key_tflops)


@pytest.mark.parametrize(("part", "kernel"), [(attention, "attend_latent"), (experts, "experts")])
def test_a_timed_kernel_that_is_wrong_fails_its_part(monkeypatch, part, kernel):
    right = getattr(CpuKernels, kernel)
    monkeypatch.setattr(CpuKernels, kernel, lambda kernels, rows, *others: right(kernels, rows * 1.5, *others))
    with pytest.raises(AssertionError, match="is off by"):
        part.main()


def test_a_figure_below_its_target_is_a_miss_on_a_gpu(monkeypatch, capsys, findings):
    monkeypatch.setattr(device, "ON_GPU", True)
    targets = device.Targets()
    targets.expect("one", 0.75, 0.75)
    targets.finish()
    targets.expect("another", 0.74, 0.75)
    with pytest.raises(SystemExit) as ending:
        targets.finish()
    assert ending.value.code == MISSED_STATUS
    assert capsys.readouterr().err == "Missed: another is at 74%, and the target is 75%\n"
    assert read_findings(findings, "figures")[1] == {"name": "another", "value": 0.74, "unit": "share", "target": 0.75}


def test_the_parts_need_no_native_module_and_no_package_that_only_the_cluster_or_the_router_does():
    named = [argument for part in PARTS.values() for argument in part.arguments]
    paths = [Path(name) for name in named if name.startswith("tests/")]
    files = [file for path in paths for file in (path.glob("test_*.py") if path.is_dir() else [path])]
    modules = [".".join(file.with_suffix("").parts) for file in files]
    modules += [name for name in named if name.startswith("bench.")]
    packages = ["ray", "pydantic", "starlette", "llguidance", "uvicorn", "prometheus_client", "grpc_health"]
    absent = dict.fromkeys([*packages, "moesaic.workers.kernels._native"])
    code = f"import sys; sys.modules.update({absent}); import tests.conftest, {', '.join(modules)}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
