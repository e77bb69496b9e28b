"""Every family, served over gRPC: against transformers, and against itself on another topology."""

import functools
from collections import Counter

import pytest
import torch

from bench.harness.bare_workers import new_job
from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernel_choice import available_kernels, load_kernels
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.model import describe_model, open_model
from tests.support.accuracy import PROMPT, assert_matches_transformers
from tests.support.checkpoints import edit_json, reference_logprobs
from tests.support.clusters import bits, start_cluster
from tests.support.exactness import REQUESTS, one_by_one
from tests.support.families import CONFIGS, extents_in, write_family, write_fp8, write_fp8_rows, write_mxfp4
from tests.support.runners import assemble, prompt_scores, scored_tokens
from tests.support.triton import triton_kernels

QUANTIZED = {"deepseek_v3 fp8": write_fp8, "qwen3_moe fp8": write_fp8, "gpt_oss mxfp4": write_mxfp4}
QUANTIZED |= {"glm4_moe fp8": write_fp8_rows}
NEW_KERNELS = ["deepseek_v3 fp8", "gpt_oss mxfp4", "olmoe", "glm4_moe"]  # between them, they use every one


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @functools.cache
    def write(name):
        """Its folder, and one that transformers reads the same values from."""
        folder = tmp_path_factory.mktemp("family")
        plain = write_family(folder / "plain", name.split()[0])
        return QUANTIZED[name](plain, folder / "quantized") if name in QUANTIZED else plain, plain

    return write


@pytest.mark.parametrize("name", [*CONFIGS, *QUANTIZED])
def test_it_matches_transformers_past_the_window_and_the_original_context(checkpoints, name):
    folder, plain = checkpoints(name)
    assert_matches_transformers(folder, reference=plain)


@pytest.mark.parametrize("kernels", available_kernels()[1:])
@pytest.mark.parametrize("name", NEW_KERNELS[:2])
def test_the_other_kernel_sets_match_too(checkpoints, name, kernels):
    folder, plain = checkpoints(name)
    assert_matches_transformers(folder, {"kernels": kernels}, plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", NEW_KERNELS)
def test_triton_matches_too(checkpoints, name):
    (folder, plain), tokens = checkpoints(name), PROMPT[:24]
    job = new_job(tokens, max_tokens=2, logprobs=0, prompt_logprobs=0)
    [entries] = scored_tokens(assemble(open_model(folder), triton_kernels(torch.float32)), [job])
    [expected] = reference_logprobs(plain, [[*tokens, entries[-2].token_id]])
    assert max(abs(entry.logprob - row[entry.token_id]) for entry, row in zip(entries, expected, strict=True)) < 1e-4


@pytest.mark.parametrize("kind", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["deepseek_v3 fp8", "qwen2_moe"])
def test_a_chunk_of_which_no_row_is_wanted_changes_nothing(checkpoints, name, kind):
    kernels = triton_kernels(torch.float32) if kind == "triton" else load_kernels(kind, torch.float32, 1)
    runner, job = assemble(open_model(checkpoints(name)[0]), kernels), new_job(PROMPT[:3], max_tokens=1, logprobs=0)
    assert scored_tokens(runner, [job], batch_tokens=2) == scored_tokens(runner, [job])


@pytest.mark.parametrize("name", [*CONFIGS, *QUANTIZED])
def test_three_expert_workers_tiers_chunks_and_a_warm_cache_change_no_bit(checkpoints, name, cache_home):
    (folder, _), requests = (
        checkpoints(name),
        [(prompt, options | {"max_tokens": 24}) for prompt, options in REQUESTS[:5]],
    )
    usual, budget = {"dtype": "bfloat16"}, "110KiB" if "qwen" in name else "90KiB"
    settings = {"experts.workers": 3, "attention.max_batch_tokens": 37, "exchange.micro_batches": 2}
    with start_cluster(folder, usual | settings | ({"experts.dram": budget} if name in QUANTIZED else {})) as cluster:
        cold, warm = cluster.generate_all(requests), cluster.generate_all(requests)
        alone = cluster.client.generate(requests[0][0], **requests[0][1])
    assert max(reply.usage.cached_tokens for reply in warm) >= 48
    assert list(map(bits, cold)) == list(map(bits, warm)) == one_by_one(folder, requests, usual)
    assert bits(alone) == bits(cold[0])


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {"attention_bias": True, "rope_interleave": False, "norm_topk_prob": False, "n_group": 2}),
        ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 20, "first_k_dense_replace": 0}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 18, "decoder_sparse_step": 2}),
    ],
)
def test_variants_match(tmp_path, model_type, changes):
    assert_matches_transformers(write_family(tmp_path, model_type, **changes))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "mixtral", "qwen2_moe"])
def test_fused_and_per_expert_tensors_give_equal_scores(checkpoints, tmp_path, model_type):
    published, fused = checkpoints(model_type)[0], write_family(tmp_path, model_type, published=False)
    assert [any(".experts.0." in e.name for e in Checkpoint(own)) for own in (published, fused)] == [True, False]
    assert torch.equal(prompt_scores(published, PROMPT[:40]), prompt_scores(fused, PROMPT[:40]))


@pytest.mark.parametrize("name", [*CONFIGS, *QUANTIZED])
def test_every_byte_of_every_tensor_has_one_place(checkpoints, name):
    folder, used = checkpoints(name)[0], Counter()
    for extent in extents_in(open_model(folder).weights):
        used[extent.name] += extent.nbytes
    assert used == {extent.name: extent.nbytes for extent in Checkpoint(folder) if "eh_proj" not in extent.name}


def test_quantized_weights_stay_so_in_memory(checkpoints):
    deepseek, oss = (open_model(checkpoints(name)[0]).weights for name in NEW_KERNELS[:2])
    assert (
        deepseek.moe_layers[0].expert_format.gated
        == deepseek.layers[0].feed_forward.matrices.format.down
        == Quantization(8, 32, True, shared=True)
    )
    assert [layer.mixer.output.parts[0][1] for layer in deepseek.layers[:2]] == [
        Quantization(8, 64, True, shared=True),
        None,
    ]
    assert oss.moe_layers[0].expert_format.gated == Quantization(4, 32, True, "e8m0")


def test_a_window_frees_its_old_blocks(checkpoints):
    """A block is for half of the layers, so keeping all of 448 tokens would take 56."""
    folder, options = checkpoints("gpt_oss")[0], {"max_tokens": 298, "ignore_eos": True, "logprobs": 1, "seed": 1}
    with start_cluster(folder) as roomy:
        expected, block_bytes = roomy.client.generate(PROMPT, **options), 2 * 2 * 2 * 16 * 32 * 4
    with start_cluster(folder, {"attention.kv_cache": 31 * block_bytes}) as tight:
        assert list(map(bits, tight.generate_all([(PROMPT, options)] * 2))) == [bits(expected)] * 2


def test_every_spelling_of_yarn_means_the_same(tmp_path):
    folder, yarn = write_family(tmp_path, "qwen3_moe"), {"factor": 16, "original_max_position_embeddings": 32}
    expected = describe_model(folder)
    for section, key in [("rope_scaling", "type"), ("rope_scaling", "rope_type"), ("rope_parameters", "type")]:
        edit_json(
            folder / "config.json",
            **{"rope_parameters": None, "rope_scaling": None, "rope_theta": 700} | {section: yarn | {key: "yarn"}},
        )
        assert describe_model(folder) == expected
    edit_json(folder / "config.json", max_position_embeddings=40)
    assert describe_model(folder).max_positions == 16 * 32


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llama4"}, "mixture-of-experts model whose model_type 'llama4' is not supported"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt .* is 'e5m2'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is not supported; supported: fp8, mxfp4"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4' is not supported for deepseek_v3"),
        ({"scoring_func": "tanh"}, "scoring_func .* is 'tanh'"),
        ({"n_group": 3}, "2 of 3 groups, from 8 experts"),
    ],
)
def test_what_is_not_supported_is_named_from_the_config_alone(checkpoints, tmp_path, changes, cause):
    (tmp_path / "config.json").write_bytes((checkpoints("deepseek_v3")[0] / "config.json").read_bytes())
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        describe_model(tmp_path)


def test_a_dense_model_is_called_so(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(CheckpointError, match=r"a dense model, .* 'gpt2' is not supported; supported: deepseek_v2"):
        describe_model(tmp_path)
