"""Answers have the same bits with each method of speculation as with none."""

import random

import pytest

from bench.harness.checked_streams import Streams
from moesaic.workers.attention.execution import build_runner
from moesaic.workers.attention.execution.recorded_decode import RecordedDecode
from moesaic.workers.attention.sampling.gpu import sample_on_device
from tests.support.cache_kinds import CACHE_KINDS
from tests.support.clusters import bits, start_cluster, wait_for
from tests.support.dense import write_dense
from tests.support.exactness import one_by_one
from tests.support.families import write_family
from tests.support.prediction_layers import write_predicting

OFF = {"speculation.method": "off"}
SUFFIX = {"speculation.method": "suffix", "speculation.tokens": 5}
LETTERS = [97, 98, 99]
FEW = {"logit_bias": dict.fromkeys(LETTERS, 14)}  # so that any drafter is often right, and often wrong
COMMON = {"max_tokens": 45, "ignore_eos": True, "logprobs": 2} | FEW
STYLES = [
    {"temperature": 0},
    {"seed": 1, "temperature": 3, "top_k": 3},
    {"seed": 2, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.2},
    {"temperature": 0, "frequency_penalty": 0.4, "prompt_logprobs": 1},
]
REQUESTS = [(random.Random(seed).choices(LETTERS, k=20 + 13 * seed), COMMON | own) for seed, own in enumerate(STYLES)]


def counts(cluster):
    status = cluster.workers["attention-0"].measure().speculation
    return status.accepted_tokens, status.drafted_tokens


def check_same(folder, settings, requests=REQUESTS):
    expected = one_by_one(folder, requests, OFF)
    with start_cluster(folder, settings) as cluster:
        for _ in range(2):  # the second time from the prefix cache
            assert list(map(bits, cluster.generate_all(requests))) == expected
        accepted, drafted = counts(cluster)
        assert 0 < accepted < drafted
        return cluster.metric("num_preemptions_total")


@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_every_kind_of_cache_forgets_a_rejected_draft(tmp_path, kind):
    check_same(CACHE_KINDS[kind](tmp_path), SUFFIX)


def test_the_sampler_for_gpus_counts_a_draft_in_the_penalties(tiny, monkeypatch):
    monkeypatch.setattr(build_runner, "sample_on_host", sample_on_device)
    check_same(tiny, SUFFIX)


def test_drafts_whose_length_the_worker_chooses(tiny):
    check_same(tiny, {})


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe"])
def test_the_prediction_layer(tmp_path, name):
    settings = {"speculation.method": "mtp", "speculation.tokens": 3, "attention.max_batch_tokens": 24}
    check_same(write_predicting(tmp_path, name)[0], settings)


@pytest.mark.parametrize("kind", ["dense with a larger vocabulary", "with experts and windows"])
def test_a_draft_model(tiny, tmp_path, kind):
    draft = write_dense(tmp_path, vocab_size=288) if "dense" in kind else write_family(tmp_path, "gpt_oss")
    check_same(tiny, {"speculation.draft_model": draft, "speculation.tokens": 3, "attention.max_batch_tokens": 24})


def test_a_model_that_drafts_for_itself_is_always_right_even_when_it_samples(tiny):
    """So the draft model's cache is right too, through chunks, cache hits and preemption."""
    requests = [(prompt, {"max_tokens": 60, "ignore_eos": True, "seed": 5}) for prompt, _ in REQUESTS]
    settings = {"speculation.draft_model": tiny, "speculation.tokens": 4, "attention.max_batch_tokens": 24}
    with start_cluster(tiny, settings | {"attention.kv_cache": "900KiB"}) as cluster:
        cluster.generate_all(requests + requests)
        accepted, drafted = counts(cluster)
        assert accepted == drafted > 0
        assert cluster.metric("num_preemptions_total")


@pytest.mark.parametrize("method", ["suffix", "draft"])
def test_preemption(tiny, method):
    draft = {"speculation.method": "draft", "speculation.draft_model": tiny} if method == "draft" else {}
    requests = [(prompt, options | {"max_tokens": 70}) for prompt, options in REQUESTS]
    assert check_same(tiny, SUFFIX | draft | {"attention.kv_cache": "900KiB" if draft else "450KiB"}, requests)


def test_grammars_rules_and_stops(tiny):
    prompt = REQUESTS[1][0]
    usual = {"max_tokens": 50, "logprobs": 1, "seed": 3, "temperature": 3} | FEW
    schema = {"type": "array", "items": {"enum": ["ab", "abc"]}, "minItems": 9}
    each = [
        {"guided_regex": "(ab|abc|cc)+a"},
        {"json_schema": schema},
        {"guided_regex": "[a-c]{40}", "bad_words": ["aba"], "frequency_penalty": 0.2},
        {"allowed_token_ids": LETTERS[:2], "bad_words": ["aaa"]},
        {"stop_token_ids": [99], "min_tokens": 25},
        {"stop": ["cabc"]},
    ]
    requests = [(prompt, usual | own) for own in each]
    expected = one_by_one(tiny, requests, OFF)
    with start_cluster(tiny, SUFFIX) as cluster:
        for (prompt, options), own in zip(requests, expected, strict=True):
            before = counts(cluster)[0]
            assert bits(cluster.client.generate(prompt, **options)) == own
            assert counts(cluster)[0] > before, options


@pytest.mark.parametrize("link", ["shm", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tcp", "gloo"))])
def test_every_link_replays_drafted_steps_and_survives_an_expert_workers_loss(tiny, link, monkeypatch):
    replayed, load = [], RecordedDecode._load
    monkeypatch.setattr(RecordedDecode, "_load", lambda *given: (replayed.append(given[1]), load(*given)))
    settings = SUFFIX | {"experts.workers": 2, "exchange.link": link, "exchange.micro_batches": 2}
    requests = [(prompt, options | {"max_tokens": 150}) for prompt, options in REQUESTS]
    expected = one_by_one(tiny, requests, OFF)
    with start_cluster(tiny, settings) as cluster:
        streams = [cluster.client.stream(prompt, **options) for prompt, options in requests]
        cancelled = cluster.client.stream(requests[0][0], **requests[0][1])
        firsts = [next(stream) for stream in (*streams, cancelled)]
        cancelled.close()
        cluster.workers["expert-0"].close()
        for first, stream, (_, tokens, _) in zip(firsts, streams, expected, strict=False):
            assert [token for reply in (first, *stream) for token in reply.token_ids] == tokens
        assert list(map(bits, cluster.generate_all(requests))) == expected
        cluster.wait_until_idle()
    assert link == "gloo" or any(batch.sequences < batch.size for batch in replayed)


@pytest.mark.parametrize("method", ["suffix", "mtp"])
def test_streams_go_on_when_their_attention_worker_is_lost(tmp_path, method):
    folder = write_predicting(tmp_path, "qwen3_5_moe")[0]
    settings = {"speculation.method": method, "speculation.tokens": 3, "attention.workers": 2}
    with start_cluster(folder, settings) as cluster, Streams(cluster.client, REQUESTS) as streams:
        wait_for(lambda: counts(cluster)[0] and cluster.router.poll().open_jobs["attention-0"])
        cluster.workers["attention-0"].close()
        streams.await_turn()
    assert not streams.faults
