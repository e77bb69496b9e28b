"""What `plan` says about a prefill pool, and how `serve` lays one out."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from moesaic.cluster.cli import app
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.initial import lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.model import open_model
from tests.support.plans import plan

DEEPSEEK = Path(__file__).parents[3] / "bench" / "harness" / "deepseek_v3"
CLUSTER = [
    DEEPSEEK,
    "--hardware",
    "H800",
    "--gpus",
    8,
    "--nodes",
    4,
    "--set",
    "experts.workers=16",
    "--set",
    "groups=1",
]


def advice(prompt, output, *more, attention=16):
    sizes = ["--set", f"attention.workers={attention}", "--concurrency", 16 * attention]
    return plan(*CLUSTER, *sizes, "--prompt-tokens", prompt, "--output-tokens", output, *more)["prefill"]


def test_longer_prompts_get_a_larger_pool():
    short, long = advice(4096, 1000), advice(16384, 200)
    assert (short["drawback"], short["workers"] + short["attention_workers"]) == ("", 16)
    assert 1 <= short["workers"] < long["workers"] < 16
    assert short["longest_gap_with_pool_s"] < short["longest_gap_s"] / 2


def test_it_says_when_a_pool_is_not_worth_having():
    assert "would skip it" in advice(128, 64)["drawback"]
    assert "no gap" in advice(8192, 1)["drawback"]
    assert "needs a second attention worker" in advice(8192, 500, attention=1)["drawback"]
    assert "of the throughput" in advice(16384, 2, attention=2)["drawback"]
    assert "prefill pool" in CliRunner().invoke(app, ["plan", *map(str, CLUSTER)]).stdout


def test_a_given_pool_is_rated_and_written(tmp_path):
    output = tmp_path / "plan.yaml"
    given = advice(4096, 1000, "--set", "prefill.workers=4", "--output", output, attention=12)
    config = load_config(output, [])
    assert (given["workers"], config.prefill.workers, config.attention.workers) == (4, 4, 12)
    with pytest.raises(ConfigError, match=r"prefill\.workers is 40, but"):
        plan(*CLUSTER, "--set", "prefill.workers=40")


@pytest.mark.parametrize("command", [["plan", str(DEEPSEEK), "--hardware", "H800"], ["config"]], ids=["plan", "config"])
def test_what_serve_would_refuse_is_refused(command):
    settings = ["--set", "prefill.workers=1", "--set", "attention.prefix_cache=false"]
    with pytest.raises(ConfigError, match="prefix_cache is false"):
        CliRunner().invoke(app, [*command, *settings], catch_exceptions=False)


def layout_on(folder, node, *settings):
    return lay_out(load_config(None, list(settings)), open_model(folder), [node]).workers


def test_prefill_workers_get_gpus_of_their_own_and_their_part_of_the_cores(tiny):
    gpus, cpus = Node("node", "host", 32, 512 << 30, gpus=8), Node("node", "host", 12, 64 << 30)
    roles = [own.need.role for own in layout_on(tiny, gpus, "prefill.workers=2")]
    assert roles == ["attention"] + ["prefill"] * 2 + ["expert"] * 5
    with pytest.raises(ConfigError, match="4 attention, 2 prefill and 4 expert workers"):
        layout_on(tiny, gpus, "prefill.workers=2", "attention.workers=4", "experts.workers=4", "experts.device=cuda")
    assert [own.settings.threads for own in layout_on(tiny, cpus, "prefill.workers=2", "experts.workers=0")] == [4] * 3
