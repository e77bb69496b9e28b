"""When `serve` and `plan` let dense layers stream."""

from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from moesaic.cluster.cli import app
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.beside import at_full_size
from moesaic.cluster.layout.initial import lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.errors import ConfigError
from moesaic.workers.dense import opening
from moesaic.workers.footprint import GPU_WORKING_BYTES, attention_room, sequence_kv_bytes
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import write_granite
from tests.support.plans import plan

DEEPSEEK = Path(__file__).parents[3] / "bench" / "harness" / "deepseek_v3"
CONFIG = load_config(None, ["experts.workers=0", "attention.kv_cache=1MiB"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(write_granite(tmp_path_factory.mktemp("deep"), num_hidden_layers=16))


def node(memory_bytes):
    return [Node("node", "127.0.0.1", 2, memory_bytes)]


def test_auto_streams_only_when_nothing_else_fits(model):
    roomy = lay_out(CONFIG, model, node(1 << 40))
    needed_bytes = roomy.workers[0].need.reserved_bytes
    assert lay_out(CONFIG, model, node(needed_bytes + (1 << 20))).attention.weights_bytes is None

    small = lay_out(CONFIG, model, node(needed_bytes - 1))
    assert roomy.weights.least_dense_bytes < small.attention.weights_bytes < roomy.weights.dense_bytes
    assert small.workers[0].need.memory_bytes < needed_bytes
    assert small.workers[0].settings.dram_bytes > 0
    assert not at_full_size(CONFIG, model, node(needed_bytes - 1), [], roomy)
    with pytest.raises(ConfigError, match="not enough memory"):
        lay_out(CONFIG, model, node(needed_bytes - roomy.weights.dense_bytes))


def test_no_node_is_refused_where_a_smaller_one_serves(model):
    config = load_config(None, ["experts.workers=0"])
    whole = lay_out(CONFIG, model, node(1 << 40))
    needed_bytes = whole.workers[0].need.reserved_bytes - (1 << 20)  # without a KV cache
    context_bytes = sequence_kv_bytes(model.spec, "float32", min(whole.attention.max_model_len, 1024))
    for more_bytes in range(context_bytes - (200 << 10), context_bytes + (200 << 10), 50 << 10):
        assert lay_out(config, model, node(needed_bytes + more_bytes)).attention.kv_cache_bytes


def test_a_budget_that_holds_no_ring_is_refused(model):
    with pytest.raises(ConfigError, match=r"attention\.weights is 1\S* ?KiB, and the embedding"):
        lay_out(load_config(None, ["attention.weights=1KiB"]), model, node(1 << 40))
    with pytest.raises(ConfigError, match=r"attention\.weights is 1\S* ?GiB, and the embedding"):
        plan(DEEPSEEK, "--hardware", "H800", "--set", "attention.weights=1GiB")


def test_a_gpu_worker_goes_by_its_free_memory(model, monkeypatch):
    layout = lay_out(load_config(None, []), model, node(1 << 40))

    def budget_with(free_bytes, has_experts=False):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (GPU_WORKING_BYTES + free_bytes, 0))
        return opening._gpu_budget(model, layout.weights, layout.attention, has_experts)

    assert budget_with(layout.weights.dense_bytes) is None
    room_bytes = attention_room(model.spec, layout.attention)  # which colocated experts will leave free
    assert budget_with(layout.weights.dense_bytes + room_bytes, has_experts=True)
    assert budget_with(layout.weights.all_bytes + room_bytes, has_experts=True) is None
    assert layout.weights.least_dense_bytes <= budget_with(layout.weights.dense_bytes - 1) < layout.weights.dense_bytes


@pytest.mark.parametrize(("memory", "tiers"), [("64GiB", {"dram"}), ("16GiB", {"dram", "ssd"})])
def test_the_plan_serves_deepseek_on_one_small_gpu_and_says_what_it_costs(tmp_path, memory, tiers):
    hardware, output = tmp_path / "desk.yaml", tmp_path / "plan.yaml"
    sheet = "gpu_memory: 12GB\ngpu_memory_rate: 500GB/s\ngpu_rate: 50TFLOP/s\n"
    hardware.write_text(f"{sheet}cores: 8\nmemory: {memory}\ndisk: 2TB\ndisk_rate: 7GB/s\n")
    arguments = DEEPSEEK, "--hardware", hardware, "--concurrency", 1, "--set", "max_model_len=8192"
    figures = plan(*arguments, "--output", output)
    assert sum(figures["attention"]["gpu"].values()) <= 12e9
    assert set(figures["streamed"]) == tiers
    assert figures["attention"]["gpu"]["KV cache"] >= 8192 * 61 * 576 * 2
    assert figures["between_tokens_s"] > figures["streaming_s"] > 0.3

    written = load_config(output, [])
    assert figures["attention"]["gpu"]["dense weights"] <= written.attention.weights < figures["weights"]["dense_bytes"]
    assert plan(*arguments, "--config", output)["streamed"] == pytest.approx(figures["streamed"], abs=1 << 10)
    assert "so no step takes less than" in CliRunner().invoke(app, ["plan", *map(str, arguments)]).stdout


def test_layers_and_experts_on_one_node_share_its_disk(tmp_path):
    (tmp_path / "cpu.yaml").write_text("cores: 8\nmemory: 16GiB\ndisk: 2TB\ndisk_rate: 7GB/s\n")
    figures = plan(DEEPSEEK, "--hardware", tmp_path / "cpu.yaml", "--concurrency", 1, "--set", "experts.workers=1")
    experts_bytes = figures["tiers"]["ssd"] * 8 / 256
    assert figures["between_tokens_s"] > (figures["streamed"]["ssd"] + experts_bytes) / 7e9


def test_the_plan_streams_nothing_where_the_weights_fit():
    assert not plan(DEEPSEEK, "--hardware", "H800", "--gpus", 1, "--concurrency", 1)["streamed"]
