"""The planner credits a GPU feature only where the workers would use it."""

import json
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
from typer.testing import CliRunner

from bench.ceilings.__main__ import compile_with
from moesaic.cluster.cli import app
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.pool_sizes import size_pools
from moesaic.cluster.planning.estimates.link_times import LinkTimes
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.cluster.planning.estimates.scenario import Scenario, Workload
from moesaic.cluster.planning.estimates.speed import SpeedEstimator
from moesaic.cluster.planning.goals import BurstGoal
from moesaic.cluster.planning.hardware.constants import KERNEL_SHARES
from moesaic.cluster.planning.hardware.hardware_file import GPUS, load_hardware
from moesaic.protos.errors import ConfigError
from moesaic.workers.attention.execution import cuda_graphs
from moesaic.workers.footprint import MAX_GRAPH_TOKENS
from tests.support.plans import plan

ROOT = Path(__file__).parents[3]
DEEPSEEK = ROOT / "bench" / "harness" / "deepseek_v3"
SPLIT = ["attention.workers=2", "experts.workers=2", "groups=1"]
COUNTED_AS = {
    "latent_attention": "latent attention",
    "grouped_query_attention": "grouped-query attention",
    "16_bit_weights": "bfloat16 experts",
    "fp8_weights": "FP8 experts",
    "int8_weights": "int8 experts",
    "int4_weights": "int4 experts",
    "mxfp4_weights": "MXFP4 experts",
    "nvfp4_weights": "NVFP4 experts",
}


def cut_down(folder: Path, **changes) -> Path:
    values = json.loads((DEEPSEEK / "config.json").read_text()) | {"num_hidden_layers": 4} | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in values.items() if value is not None}))
    return folder


@pytest.fixture
def fp8(tmp_path):
    """Four layers of DeepSeek-V3, which fit one GPU."""
    return cut_down(tmp_path)


def figures_of(model, settings, gpu="H100", gpus=4, nodes=1):
    options = [f"--set={own}" for own in settings]
    return plan(model, "--hardware", gpu, "--gpus", gpus, "--nodes", nodes, *options)


def describe(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False).stdout


def scenario_of(model, settings):
    config = load_config(None, settings)
    hardware = load_hardware("H100", "bfloat16", "auto", 1, 8, None)
    sizes = ModelSizes.of(model, config)
    return Scenario(config, sizes, hardware, Workload(64, 100, 100), size_pools(config, 8), 1, Fraction(1))


@pytest.mark.slow
def test_no_kernel_is_taken_to_be_faster_than_its_instructions_allow():
    pytest.importorskip("triton")
    cases = compile_with(sys.executable)
    for name, share in KERNEL_SHARES.items():
        assert share.value * GPUS["H100"].flops_per_s / 1e12 <= cases[COUNTED_AS[name]]["serial"], name


@pytest.mark.parametrize(
    ("gpu", "setting", "share", "has_fp8_rows"),
    [
        ("H100", "activations=auto", "fp8_weights", True),
        ("L40S", "activations=auto", "fp8_weights", True),
        ("A100", "activations=auto", "unpacked_fp8_weights", False),
        ("H100", "activations=model", "unpacked_fp8_weights", False),
        ("H100", "dtype=float32", "float32", False),
        ("H100", "exchange.format=compact", "fp8_weights", False),
        ("H100", "experts.device=cpu", "fp8_weights", False),
    ],
)
def test_fp8_is_used_only_where_workers_use_it(fp8, gpu, setting, share, has_fp8_rows):
    figures = figures_of(fp8, [*SPLIT, setting], gpu)
    assert {"fp8_weights", "unpacked_fp8_weights", "float32"} & set(figures["constants"]) == {share}
    assert figures["fp8_rows"] == has_fp8_rows


def test_fp8_rows_halve_requests_and_leave_replies(fp8):
    plain, rounded = (figures_of(fp8, [*SPLIT, f"activations={own}"]) for own in ("model", "fp8"))
    saved_bytes = plain["network_bytes_per_token"] - rounded["network_bytes_per_token"]
    assert saved_bytes == pytest.approx(2 * (7168 - 4 * 7168 // 128), rel=0.01)


def test_it_refuses_the_fp8_activations_that_serve_would(tmp_path):
    with pytest.raises(ConfigError, match=r"compute capability 8\.9"):
        figures_of(cut_down(tmp_path), ["activations=fp8"], "A100")
    with pytest.raises(ConfigError, match="a checkpoint with FP8 weights"):
        figures_of(cut_down(tmp_path, quantization_config=None), ["activations=fp8"])


@pytest.mark.parametrize(("device", "dtype"), [("cuda", "float16"), ("cpu", "float32")])
def test_a_float16_checkpoint_stays_so_if_both_pools_are_on_gpus(tmp_path, device, dtype):
    model = cut_down(tmp_path, torch_dtype="float16", quantization_config=None)
    text = describe(model, "--hardware", "H200", "--gpus", 4, "--set", f"experts={{workers: 2, device: {device}}}")
    assert f" {dtype}, " in text


def test_ipc_is_estimated_only_if_asked_for_and_within_a_node(fp8):
    auto, ipc = (figures_of(fp8, [*SPLIT, f"exchange.link={link}"]) for link in ("auto", "ipc"))
    apart = figures_of(fp8, [*SPLIT, "exchange.link=ipc"], gpus=2, nodes=2)
    assert [own["link"] for own in (auto, ipc, apart)] == ["nccl", "ipc", "nccl"]
    assert apart == figures_of(fp8, SPLIT, gpus=2, nodes=2)
    assert ipc["between_tokens_s"] < auto["between_tokens_s"]
    assert auto["attention"]["gpu"]["links"] - ipc["attention"]["gpu"]["links"] == 2 * (400 << 20)


def test_an_ipc_pass_merges_only_the_rows_of_one_step(fp8):
    links = LinkTimes(scenario_of(fp8, [*SPLIT, "exchange.link=ipc", "attention.max_batch_tokens=100"]), callers=2)
    assert (links.passes(50), links.passes(100)) == (1, 2)


def test_only_links_between_gpus_carry_both_directions_at_once(fp8):
    nccl, gloo = (LinkTimes(scenario_of(fp8, [*SPLIT, f"exchange.link={own}"]), 2) for own in ("nccl", "gloo"))
    assert nccl.busy_s(8) < nccl.waited_s(8, 0) == gloo.waited_s(8, 0) == gloo.busy_s(8)


@pytest.mark.parametrize(
    ("settings", "runs_ahead"),
    [
        (["experts.workers=0"], True),
        (["experts.workers=0", "experts.hbm=4GiB"], False),
        (["experts.workers=0", "attention.cuda_graphs=false"], False),
        ([*SPLIT, "exchange.link=ipc"], True),
        (SPLIT, False),
    ],
)
def test_the_hosts_time_is_hidden_only_in_decode_steps_that_are_one_graph(fp8, settings, runs_ahead):
    scenario = scenario_of(fp8, settings)
    tiers = BurstGoal().plan(scenario).memory.tiers
    constants = scenario.hardware.constants.changed({"python_step_s": 0})
    idle_host = replace(scenario, hardware=replace(scenario.hardware, constants=constants))
    real, ideal = (SpeedEstimator(own, tiers).worker().step_s for own in (scenario, idle_host))
    assert (real(0, 4) == ideal(0, 4)) == runs_ahead
    assert real(10, 4) > ideal(10, 4)
    assert cuda_graphs._SIZES[-1] == MAX_GRAPH_TOKENS


@pytest.mark.parametrize(("activations", "tile_rows"), [("auto", 128), ("model", 64)])
def test_an_experts_spare_rows_cost_arithmetic(fp8, activations, tile_rows):
    scenario = scenario_of(fp8, [*SPLIT, f"activations={activations}"])
    assert scenario.kernels(scenario.experts).experts().computed_pairs(pairs=16, experts=8) == 8 * tile_rows


@pytest.mark.parametrize(("gpu", "basis"), [("H800", "counted"), ("L40S", "assumed")])
def test_each_constant_says_how_it_is_known(fp8, gpu, basis):
    constants = figures_of(fp8, SPLIT, gpu)["constants"]
    bases = [constants[name]["basis"] for name in ("gpu_rate", "fp8_weights", "nccl_call_s")]
    assert bases == ["published", basis, "assumed"]
    assert "measured" not in {own["basis"] for own in constants.values()}
    lines = describe(fp8, "--hardware", gpu, "--gpus", 4, *(f"--set={own}" for own in SPLIT)).splitlines()
    for own in constants.values():
        assert any(line.split()[0] == own["basis"] for line in lines if line.endswith(own["meaning"]))


def test_the_shipped_config_for_deepseek_is_the_planners_choice():
    options = [DEEPSEEK, "--hardware", "H800", "--gpus", 8, "--nodes", 3]
    options += ["--concurrency", 1536, "--prompt-tokens", 4489, "--output-tokens", 1000]
    assert plan(*options, "--config", ROOT / "deploy" / "configs" / "deepseek-v3.yaml") == plan(*options)


def test_the_planner_imports_neither_torch_nor_triton():
    code = "import sys, bench.on_paper; sys.exit(bool({'torch', 'triton'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.slow
def test_the_docs_have_the_figures_of_the_estimate_on_paper():
    result = subprocess.run([sys.executable, "-m", "bench.on_paper"], capture_output=True, text=True, cwd=ROOT)
    rates = [line[60:].split()[0] for line in result.stdout.splitlines() if " + " in line[60:] and line[-1].isdigit()]
    assert len(rates) == 8
    assert [rate for rate in rates if f"| {rate} |" not in (ROOT / "docs" / "planning.md").read_text()] == []
