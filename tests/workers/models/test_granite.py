"""Tiny Granites, served over gRPC, against transformers."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic.protos.errors import MoesaicError
from moesaic.workers.kernel_choice import available_kernels
from tests.support.accuracy import PROMPT, assert_matches_transformers
from tests.support.checkpoints import write_granite
from tests.support.clusters import start_cluster
from tests.support.tokenizers import EOS


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kernels", available_kernels())
def test_prefill_and_decode_match(tiny, kernels):
    assert_matches_transformers(tiny, {"kernels": kernels, "experts.workers": 2})


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": False},
        {"attention_bias": False, "num_key_value_heads": 6, "num_experts_per_tok": 1},
        {"save_options": {"max_shard_size": "100KB"}},
        {"save_options": {"save_original_format": False}},
        {"dtype": torch.float16},
        {"shared_intermediate_size": 29},
    ],
    ids=["untied", "plain attention", "sharded", "in-memory names", "float16", "shared expert"],
)
def test_variants_match(tmp_path, options):
    assert_matches_transformers(write_granite(tmp_path, **options))


def test_tied_embeddings_match_with_a_stored_head_too(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    edit_tensors(
        folder, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    )
    assert_matches_transformers(folder)


def test_a_scored_prompt_has_an_entry_for_every_token_even_if_cached_or_followed_by_eos(tiny):
    with start_cluster(tiny) as cluster:
        for prompt in (PROMPT[:6], PROMPT[:40], PROMPT[:40]):
            plain = cluster.client.generate(prompt, max_tokens=1, temperature=0, logprobs=1, prompt_logprobs=1)
            bent = cluster.client.generate(
                prompt, temperature=3, top_k=2, logit_bias={EOS: 100}, logprobs=1, prompt_logprobs=1
            )
            entries = [*bent.prompt_logprobs, *bent.logprobs]
            assert [entry.token_id for entry in entries] == [*prompt, EOS]
            assert [entry.HasField("logprob") for entry in entries] == [False] + [True] * len(prompt)
            assert all(-math.inf < entry.logprob < 0 for entry in entries[1:])
            # They come from before the bias, the temperature and the filter.
            assert (bent.prompt_logprobs, bent.logprobs[0].top) == (plain.prompt_logprobs, plain.logprobs[0].top)
            assert plain.logprobs[0].logprob == plain.logprobs[0].top[0].logprob


def test_weights_that_give_nan_fail_only_the_requests_that_meet_them(tmp_path):
    folder = write_granite(tmp_path, tie_word_embeddings=False)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][7].fill_(math.nan))
    with start_cluster(folder) as cluster:
        with pytest.raises(MoesaicError, match=r"INTERNAL: .* not finite"):
            cluster.client.generate([5, 7, 9])
        assert len(cluster.client.generate([5, 6], max_tokens=1).token_ids) == 1
        cluster.wait_until_idle()
