import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from moesaic.cluster.cli import app
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.config.schema import Config
from moesaic.cluster.layout.initial import lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.cluster.planning.hardware.hardware_file import load_hardware
from moesaic.protos.errors import MoesaicError
from moesaic.workers.exchange.protocol.buffers import BufferPool
from moesaic.workers.exchange.protocol.terms import LinkEnd, LinkTerms
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import TINY
from tests.support.clusters import start_cluster
from tests.support.plans import plan
from tests.support.processes import moesaic

ROOT = Path(__file__).parents[3]
DEEPSEEK = [ROOT / "bench" / "harness" / "deepseek_v3", "--hardware", "H800", "--gpus", 8]
LARGE = {"hidden_size": 4096, "intermediate_size": 1536, "num_hidden_layers": 60, "num_attention_heads": 32}
LARGE |= {"num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8, "vocab_size": 150_000}


@pytest.fixture
def large(tmp_path):
    """Only the config.json of a model with 290 GB of experts."""
    (tmp_path / "config.json").write_text(json.dumps(TINY | LARGE | {"model_type": "granitemoe"}))
    return tmp_path


def describe(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False).stdout


def test_sizes_from_the_config_are_those_of_the_checkpoint(tiny):
    sizes = ModelSizes.of(tiny, Config()).weights
    weights = open_model(tiny).weights
    assert sizes.dense_bytes == weights.dense_bytes(4)
    assert sizes.all_experts_bytes == sum(
        e.nbytes for layer in weights.moe_layers for x in layer.experts for e in x.extents
    )


def test_an_int8_kv_cache_takes_17_bytes_for_every_32(large):
    layout = "--hardware", "H100", "--set", "attention.workers=1", "--set", "experts={workers: 2, device: cpu}"
    plain, small = (plan(large, *layout, "--set", f"attention.kv_dtype={own}") for own in ("auto", "int8"))
    assert 32 * small["attention"]["gpu"]["KV cache"] == 17 * plain["attention"]["gpu"]["KV cache"]


def test_link_memory_is_that_of_the_real_buffers(large):
    figures = plan(
        large,
        "--hardware",
        "H100",
        "--set",
        "experts={workers: 2, device: cpu}",
        "--set",
        "attention.max_batch_tokens=96",
    )
    pool = BufferPool(LinkEnd(LinkTerms("", "bfloat16", 60, 128, 4096, 8), (), 1), 2, 96)
    assert figures["attention"]["gpu"]["links"] == pytest.approx(len(pool.slots[0].requests[0].memory), rel=0.01)
    assert figures["network_bytes_per_token"] == pytest.approx(60 * (2 * (8192 + 32) + 8 * 8192), rel=0.01)


@pytest.mark.slow
def test_on_this_machine_it_writes_a_config_that_serves(tiny, tmp_path):
    result = moesaic("plan", tiny, "--output", tmp_path / "plan.yaml", "--set", "router.max_requests=77")
    assert "Estimates for" in result.stdout, result.stderr
    config = load_config(tmp_path / "plan.yaml")
    assert (config.model, config.router.max_requests, config.experts.workers) == (str(tiny), 77, 0)
    with start_cluster(tiny, {"attention.kv_cache": config.attention.kv_cache}) as cluster:
        assert len(cluster.client.generate([5] * 128, max_tokens=64, ignore_eos=True).token_ids) == 64
        assert min(map(sum, cluster.workers["attention-0"].take_load()[:-1])) >= 128 * TINY["num_experts_per_tok"]


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 1), (1, 8), (2, 4)])
def test_the_config_for_gpus_starts_the_workers_of_the_plan(large, tiny, nodes, gpus):
    figures = plan(large, "--hardware", "h200", "--nodes", nodes, "--gpus", gpus, "--output", large / "plan.yaml")
    machines = [Node(str(index), str(index), 96, 1 << 40, gpus) for index in range(nodes)]
    workers = lay_out(load_config(large / "plan.yaml"), open_model(tiny), machines).workers
    assert len(workers) == nodes * gpus - figures["idle_gpus"]
    assert list(figures["tiers"]) == (["hbm"] if gpus > 1 else ["hbm", "dram", "ssd"])
    assert all(sum(figures[pool]["gpu"].values()) < 141 << 30 for pool in ("attention", "experts"))


def test_the_written_config_keeps_the_users_lists_and_dates(large):
    (large / "mine.yaml").write_text(
        "chat.date: 2026-01-31\n"
        "router.allowed_origins: [https://chat.example.com]\n"
        "deployments: [{model: org/other, name: small, attention.kv_cache: 1GiB, chat.template: ''}]\n"
    )
    plan(large, "--hardware", "H200", "--config", large / "mine.yaml", "--output", large / "plan.yaml")
    given, written = (load_config(large / name) for name in ("mine.yaml", "plan.yaml"))
    assert (written.chat, written.router, written.deployments) == (given.chat, given.router, given.deployments)
    assert written.deployments[0].model_fields_set == given.deployments[0].model_fields_set


def test_attention_on_the_cpu_leaves_the_gpus_to_the_experts(large):
    options = ["--hardware", "h200", "--gpus", 4, "--set", "attention.device=cpu", "--set", "experts.device=cuda"]
    figures = plan(large, *options, "--output", large / "plan.yaml")
    assert load_config(large / "plan.yaml").experts.workers == 4 - figures["idle_gpus"]
    assert list(figures["tiers"]) == ["hbm"]


def test_more_of_anything_is_not_slower_and_the_cost_follows_the_price(large):
    def rate(gpus, concurrency):
        return plan(large, "--hardware", "H100", "--gpus", gpus, "--concurrency", concurrency)["tokens_per_s"]

    assert rate(1, 8) < rate(4, 8) < rate(8, 8) < rate(8, 512)
    figures = plan(large, "--hardware", "H100", "--gpus", 8, "--nodes", 2, "--price", 18)
    assert figures["dollars_per_million_tokens"] * figures["tokens_per_s"] == pytest.approx(10_000)


@pytest.mark.parametrize("limit", ["max_running", "max_batch_tokens"])
def test_requests_beyond_a_workers_limit_wait(large, limit):
    options = [large, "--hardware", "H100", "--set", f"attention.{limit}=4", "--concurrency"]
    many, full, few = (plan(*options, count) for count in (32, 4, 2))
    assert many["tokens_per_s"] == full["tokens_per_s"] != few["tokens_per_s"]
    assert many["first_token_s"] > 3 * 63 * full["between_tokens_s"]  # on average, three and a half waves come first


def test_a_limit_on_sequences_that_can_never_be_reached_takes_no_memory(large):
    options = [large, "--hardware", "H100", "--set"]
    assert plan(*options, "attention.max_running=1000000") == plan(*options, "attention.max_running=4096")


def test_a_hardware_file_takes_units_and_the_flags_win(tmp_path):
    (path := tmp_path / "rack.yaml").write_text(
        "gpu: NVIDIA A100-SXM4-40GB\ngpus: 4\nnodes: 3\nnetwork_rate: 400Gbps\n"
    )
    hardware = load_hardware(str(path), "bfloat16", "auto", 5, None, None)
    assert (hardware.name, hardware.nodes, hardware.constants["network_rate"]) == ("4 x A100-40GB", 5, 50e9)


@pytest.mark.parametrize(
    ("hardware", "arguments", "cause"),
    [
        (
            "gpu: L4",
            ["--concurrency", 2000],
            r"nothing fits .* attention worker needs .* GiB KV cache.* its GPU has 22",
        ),
        ("cores: 8\nmemory: 2GiB", [], r"nothing fits .* a node needs .* dense weights.* has 2\.0 GiB"),
        ("gpu: L4\ndisk: 100GB", [], "the whole checkpoint of 27"),
        ("gpu: L4", ["--set", "experts={workers: 3, device: cuda}"], "not enough GPUs"),
        ("gpu: H100", ["--set", "attention.kv_cache=200GiB"], r"nothing fits .*200\.0 GiB KV cache"),
        ("gpu: L4", ["--prompt-tokens", 5000], "5064 tokens does not fit the context of 4096"),
        ("gpu: L4", ["--set", "groups=2"], "not enough GPUs"),
        ("gpu: L4", ["--qps", 0], "--qps must be a number from 0.001 to 10,000,000, not 0"),
        ("gpu: L4", ["--first-token-ms", "nan"], "--first-token-ms must be a number"),
        ("gpu: L4", ["--between-tokens-ms", -5], "--between-tokens-ms must be a number"),
        ("gpu: L4", ["--qps", 1, "--concurrency", 4], "give only one kind"),
        ("gpu: H100", ["--qps", 0.01, "--set", "experts={workers: 3, device: cuda}"], "The target needs 4 x"),
        ("gpu: Voodoo", [], "'Voodoo' is not one of A10G"),
        ("gpu: L4\nram: 1TB", [], "unknown key 'ram'"),
        ("gpu: L4\ndisk_rate: 3", [], "disk_rate must be a rate such as"),
        ("gpu: L4\nversion: 2", [], "needs a later Moesaic"),
        ("nodes: 2", [], "must name a gpu, or give cores and memory"),
    ],
)
def test_it_says_why_not(large, hardware, arguments, cause):
    (large / "hardware.yaml").write_text(hardware)
    with pytest.raises(MoesaicError, match=cause):
        plan(large / "config.json", "--hardware", large / "hardware.yaml", *arguments)


def test_it_overwrites_nothing(large):
    shutil.copy(large / "config.json", large / "mine")
    with pytest.raises(MoesaicError, match="overwrites nothing"):
        plan(large, "--hardware", "L4", "--output", large / "mine")


def test_it_plans_within_the_autoscalers_bounds_and_names_the_idle_gpus(large, tiny):
    shipped = ROOT / "deploy" / "configs" / "cluster.yaml"
    options = ["--config", shipped, "--hardware", "H100", "--gpus", 8, "--nodes", 3, "--output", large / "plan.yaml"]
    text = describe(large, *options, "--concurrency", 2000, "--set", "autoscale.groups.max=1")
    machines = [Node(name, name, 96, 1 << 40, 8) for name in "abc"]
    workers = lay_out(load_config(large / "plan.yaml"), open_model(tiny), machines).workers
    assert 8 <= len(workers) <= 16
    assert f"{24 - len(workers)} of the 24 GPUs stay idle" in text


def test_the_first_token_waits_for_the_prompts_before_it(large):
    alone, many = (plan(large, "--hardware", "H200", "--gpus", 4, "--concurrency", count) for count in (1, 1024))
    assert alone["first_token_p95_s"] == alone["first_token_s"]
    assert many["first_token_p95_s"] > many["first_token_s"] > 10 * alone["first_token_s"]


def test_many_requests_get_groups_and_the_config_has_them(tiny, tmp_path):
    figures = plan(*DEEPSEEK, "--nodes", 8, "--concurrency", 4096, "--output", tmp_path / "plan.yaml")
    config = load_config(tmp_path / "plan.yaml")
    assert config.groups == figures["groups"] > 1
    machines = [Node(str(index), str(index), 96, 1 << 40, 8) for index in range(figures["nodes_used"])]
    config = config.model_copy(update={"model": str(tiny)})
    assert len(lay_out(config, open_model(tiny), machines).workers) == 64 - figures["idle_gpus"]


def test_it_names_the_nodes_that_would_not_help(large):
    options = [large, "--hardware", "H200", "--gpus", 8, "--nodes", 6, "--concurrency", 1, "--set", "groups=1"]
    used = plan(*options)["nodes_used"]
    assert f"Nodes {used + 1} to 6 stay idle" in describe(*options)


def test_it_says_whether_a_target_is_met_and_what_would_meet_it(large):
    options = [large, "--hardware", "H200", "--gpus", 4, "--price", 10, "--set", "experts.workers=3"]
    options += ["--first-token-ms", 800, "--between-tokens-ms", 100]
    most = plan(*options)["max_qps"]
    light, heavy = (plan(*options, "--qps", share * most) for share in (0.5, 2.5))
    assert (light["meets_target"], light["fewest"]["nodes"], light["max_qps"]) == (True, 1, most)
    assert light["tokens_per_s"] == pytest.approx(0.5 * most * 64)
    assert light["first_token_s"] < heavy["first_token_s"] < heavy["first_token_p95_s"] <= 0.8
    assert not heavy["meets_target"]
    fewest = heavy["fewest"]
    assert fewest["dollars_per_hour"] == 10 * fewest["nodes"] > 10
    assert plan(*options, "--qps", 2.5 * most, "--nodes", fewest["nodes"])["meets_target"]
    text = describe(*options, "--qps", 2.5 * most)
    assert "no, only up to" in text
    assert f"{fewest['nodes']} x (4 x H200) for up to" in text


def test_a_target_that_no_hardware_meets_gets_the_nearest_latency(large):
    options = [large, "--hardware", "H200", "--gpus", 4, "--set", "experts.workers=3", "--between-tokens-ms", 0.1]
    figures = plan(*options, "--output", large / "plan.yaml")
    assert (figures["meets_target"], figures["max_qps"], figures["fewest"]) == (False, 0, None)
    assert figures["between_tokens_s"] > 1e-4
    assert load_config(large / "plan.yaml").experts.workers == 3
    assert "not even for a request that comes alone" in describe(*options)


def test_only_cpu_workers_get_the_recorded_exchange(large):
    (large / "hardware.yaml").write_text("cores: 64\nmemory: 1TiB")

    def link(*options):
        figures = plan(large, "--concurrency", 1, "--set", "experts.workers=1", "--set", "groups=1", *options)
        return figures["message_s"], figures["link"]

    cpus = ["--hardware", large / "hardware.yaml"]
    links = [link(*cpus), *(link(*cpus, "--set", f"exchange.link={name}") for name in ("tcp", "gloo"))]
    assert [name for _, name in sorted(links)] == ["shm", "tcp", "gloo"]
    assert link("--hardware", "H200", "--gpus", 2, "--set", "experts.device=cuda") > (1e-4, "")
    assert link("--hardware", "H200", "--set", "experts.device=cpu") >= links[-1]
