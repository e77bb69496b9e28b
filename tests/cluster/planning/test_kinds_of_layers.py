"""Plans for dense models, recurrent layers, caches with several pools, and unusual experts."""

import json
from fractions import Fraction

import pytest
from typer.testing import CliRunner

from bench.harness.implied_sizes import implied_sizes
from moesaic.cluster.cli import app
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.pool_sizes import size_pools
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.cluster.planning.estimates.scenario import Scenario, Workload
from moesaic.cluster.planning.estimates.speed import SpeedEstimator
from moesaic.cluster.planning.hardware.hardware_file import load_hardware
from moesaic.protos.errors import ConfigError
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.models.layers.cache_spec import CacheLimits
from moesaic.workers.models.model import describe_model
from tests.support.plans import plan

_COMMON = {"hidden_size": 2048, "vocab_size": 32_000, "num_attention_heads": 16, "num_key_value_heads": 2}
_COMMON |= {"head_dim": 128, "max_position_embeddings": 131_072, "intermediate_size": 8192, "dtype": "bfloat16"}
_COMMON |= {"num_hidden_layers": 4, "moe_intermediate_size": 512}
LLAMA = _COMMON | {"model_type": "llama", "num_hidden_layers": 16}
QWEN = _COMMON | {"model_type": "qwen3_5_moe_text", "num_experts": 64, "num_experts_per_tok": 4}
QWEN |= {"shared_expert_intermediate_size": 512, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
QWEN |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
QWEN |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN4 = QWEN | {"model_type": "qwen4_moe_text", "ple_layer_ids": [2], "ngram_vocab_size_base": 1000, "eos_token_id": 0}
GEMMA = _COMMON | {"model_type": "gemma4_text", "enable_moe_block": True, "num_experts": 64, "top_k_experts": 4}
GEMMA |= {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 1024}
GEMMA |= {"global_head_dim": 256, "hidden_size_per_layer_input": 0}
NEMOTRON = _COMMON | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*E", "n_routed_experts": 64}
NEMOTRON |= {"num_experts_per_tok": 4, "moe_shared_expert_intermediate_size": 512, "moe_latent_size": 512}
NEMOTRON |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4}
NEMOTRON |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
STATE_BYTES = 3 * 4 * 32 * 128 * 128  # of QWEN, without those of the convolution


@pytest.fixture
def cpus(tmp_path):
    (tmp_path / "cpus.yaml").write_text("{cores: 32, memory: 256GiB}")
    return tmp_path / "cpus.yaml"


def folder_with(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_dense_model_gets_an_attention_worker_on_each_gpu_and_no_experts(tmp_path):
    model = folder_with(tmp_path, LLAMA)
    options = ["--hardware=H100", "--gpus=4", "--concurrency=512"]
    figures = plan(model, *options, "--output", tmp_path / "plan.yaml")
    assert (figures["attention"]["workers"], figures["experts"]["workers"], figures["tiers"]) == (4, 0, {})
    assert load_config(tmp_path / "plan.yaml", []).attention.workers == 4
    text = CliRunner().invoke(app, ["plan", str(model), *options], catch_exceptions=False).stdout
    assert "4 attention on cuda\n" in text
    assert "expert" not in text.partition("\n")[2].partition("The estimates rest on")[0]
    with pytest.raises(ConfigError, match=r"experts\.workers is 2, but this is a dense model"):
        plan(model, *options, "--set=experts.workers=2")


def test_a_dense_model_decodes_one_request_as_fast_as_its_weights_are_read(tmp_path, cpus):
    figures = plan(folder_with(tmp_path, LLAMA | {"tie_word_embeddings": True}), "--hardware", cpus, "--concurrency=1")
    read_s = figures["weights"]["dense_bytes"] / figures["constants"]["memory_rate"]["value"]
    assert read_s < figures["between_tokens_s"] < 1.3 * read_s


def test_a_dense_model_that_is_too_deep_streams(tmp_path):
    assert plan(folder_with(tmp_path, LLAMA | {"num_hidden_layers": 256}), "--hardware=L4")["streamed"]


def test_a_dense_model_that_is_too_large_is_refused_without_a_word_of_tiers(tmp_path):
    with pytest.raises(ConfigError, match=r"even with its layers on SSD, an attention worker needs .* dense weights"):
        plan(folder_with(tmp_path, LLAMA | {"vocab_size": 3_200_000}), "--hardware=L4")


@pytest.mark.parametrize("tokens", [100, 20_000])
@pytest.mark.parametrize("config", [QWEN, QWEN4, GEMMA, NEMOTRON], ids=lambda config: config["model_type"])
def test_a_worker_runs_the_whole_workload_in_the_planned_cache_and_not_in_much_less(tmp_path, cpus, config, tokens):
    model = folder_with(tmp_path, config)
    options = ["--hardware", cpus, "--set=experts.workers=0", "--concurrency=40", f"--prompt-tokens={tokens}"]
    budget_bytes = plan(model, *options)["attention"]["host"]["KV cache"]
    layout = describe_model(model).cache
    settings = load_config(None, []).attention
    limits = CacheLimits(settings.max_running, config["max_position_embeddings"], 512)

    def runs_all(size_bytes):
        manager = CacheManager(layout.divide(size_bytes, layout.block_bytes(2), limits), layout)
        for sequence in range(40):
            if not manager.can_admit(hit := manager.longest_hit([]), tokens):
                return False
            manager.admit(sequence, hit)
            for start in range(0, tokens + 63, 16):
                manager.route_states([(sequence, start, start + 16)])
                if manager.allocate(sequence, max(tokens, start + 16), start + 16) < start + 16:
                    return False
                manager.commit(sequence, start, start + 16, [])
        return True

    assert runs_all(budget_bytes)
    assert runs_all(budget_bytes + (1 << 20))
    assert not runs_all(budget_bytes * 3 // 4)


def test_each_sequence_that_decodes_moves_its_recurrent_states(tmp_path):
    options = ["--hardware=H100", "--concurrency=256"]
    small, large = (plan(folder_with(tmp_path, QWEN | {"linear_key_head_dim": dim}), *options) for dim in (16, 128))
    constants = large["constants"]
    moved_s = 256 * 2 * STATE_BYTES / (constants["gpu_memory_rate"]["value"] * constants["gpu_bandwidth"]["value"])
    assert large["attention"]["gpu"]["KV cache"] > 256 * 2 * STATE_BYTES
    step_s = [256 / own["decode_tokens_per_s"] for own in (small, large)]
    assert step_s[0] <= step_s[1] < step_s[0] + 1.5 * moved_s
    assert "float32" in constants


def test_an_experts_arithmetic_follows_its_own_matrices(tmp_path, cpus):
    def prefill_s(inner):
        """Of 512 tokens, when reading takes no time."""
        config = load_config(None, ["experts.workers=0"])
        sizes = ModelSizes.of(folder_with(tmp_path, NEMOTRON | {"moe_intermediate_size": inner}), config)
        scenario = Scenario(config, sizes, hardware, Workload(1, 512, 1), size_pools(config, 0), 1, Fraction(1))
        return 1 / SpeedEstimator(scenario, {"dram": 1}).burst_tokens_per_s()

    cpus.write_text("{cores: 32, memory: 256GiB, cpu_rate: 1TFLOP/s, memory_rate: 1000000GB/s}")
    hardware = load_hardware(str(cpus), "bfloat16", "auto", None, None, None)
    layers, tokens, chosen, matrices = 2, 512, 4, 2
    more_flops = layers * tokens * chosen * matrices * 2 * NEMOTRON["moe_latent_size"] * 1024
    assert prefill_s(2048) - prefill_s(1024) == pytest.approx(more_flops / 1e12, rel=1e-3)


@pytest.mark.parametrize("config", [LLAMA, QWEN, GEMMA, NEMOTRON], ids=lambda config: config["model_type"])
@pytest.mark.parametrize("algorithm", ["", "NVFP4"])
def test_the_weights_are_those_of_transformers_model(tmp_path, config, algorithm):
    if algorithm:
        described = {"quant_algo": algorithm, "group_size": 16, "exclude_modules": ["lm_head"]}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    model = folder_with(tmp_path, config)
    weights = plan(model, "--hardware=H100")["weights"]
    within = 0.02 if algorithm else 0.005  # the kernels' own layout adds a little to such small quantized matrices
    assert (weights["dense_bytes"], weights["expert_bytes"]) == pytest.approx(tuple(implied_sizes(model)), rel=within)
