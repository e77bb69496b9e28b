"""Answers about images match transformers, and have the same bits however they are computed."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic.cluster.convert.options import Options
from moesaic.cluster.convert.quantize_checkpoint import convert
from moesaic.workers.attention.encoding.fetcher import ImageFetcher
from tests.support.clusters import bits, start_cluster, wait_for
from tests.support.exactness import one_by_one
from tests.support.hybrid_families import write_hybrid
from tests.support.images import (
    FAMILIES,
    OPTIONS,
    add_qwen_processor,
    chats,
    encoded_images,
    largest_difference,
    noise,
    turn,
    vision_model,
    write_vision,
)
from tests.support.long_prompts import total
from tests.support.prediction_layers import write_predicting
from tests.workers.exchange.ipc.interpreted import use_triton

SLOW = pytest.mark.slow
REQUESTS = [(chat, OPTIONS | scores) for scores in ({}, {"prompt_logprobs": 2}) for chat in chats()]
QWENS = ["qwen3_vl_moe", "qwen3_5_moe"]


@functools.cache
def expected(family):
    return one_by_one(vision_model(family), REQUESTS, {"speculation.method": "off"})


def together(cluster):
    return list(map(bits, cluster.generate_all(REQUESTS)))


@pytest.mark.parametrize("family", FAMILIES)
def test_in_small_chunks_on_expert_workers_and_from_the_cache_it_matches_transformers_and_keeps_its_bits(family):
    settings = {"attention.max_batch_tokens": 13, "experts.workers": 2, "exchange.micro_batches": 2}
    with start_cluster(vision_model(family), settings if family in QWENS else {"attention.max_batch_tokens": 7}) as own:
        assert together(own) == expected(family)
        encoded = encoded_images(own)
        again = [own.client.generate(chat, **OPTIONS) for chat in chats()]
        assert list(map(bits, again)) == expected(family)[: len(again)]
        assert all(reply.usage.cached_tokens >= 32 for reply in again)
        assert encoded_images(own) == encoded == 4
        worst = max(largest_difference(own.client, vision_model(family), chat) for chat in chats()[1:3])
    print(f"largest difference in a log-probability: {worst:.1e}")
    assert worst < 1e-4


@pytest.mark.parametrize(
    ("family", "kv_cache", "tokens"),
    [("qwen3_vl_moe", "384KiB", 60), pytest.param("qwen3_5_moe", "400KiB", 150, marks=SLOW)],
)
def test_preempted_sequences_get_their_images_again_and_keep_their_bits(family, kv_cache, tokens):
    requests = [([turn(noise(seed), "Go on.")], OPTIONS | {"max_tokens": tokens}) for seed in range(4)]
    settings = {"attention.kv_cache": kv_cache, "attention.prefix_cache": False, "max_model_len": 256}
    with start_cluster(vision_model(family), settings) as cluster, ThreadPoolExecutor() as threads:
        worker, encoder = cluster.workers["attention-0"], cluster.workers["encoder-0"]
        worker.use_encoders({})
        replies = threads.submit(cluster.generate_all, requests)
        wait_for(lambda: len(worker._images._holds) == len(requests))
        # All start in one step, since the engine waits until all have their rows.
        worker._engine.post(lambda: wait_for(lambda: "fetch images" not in {own.name for own in threading.enumerate()}))
        worker.use_encoders({"encoder-0": encoder.info.address})
        crowded = list(map(bits, replies.result()))
        assert cluster.metric("num_preemptions_total") > 0
        assert encoder.measure().encoder.cache_hits > 0
        assert crowded == [bits(cluster.client.generate(chat, **options)) for chat, options in requests]


def test_images_of_one_size_share_only_the_text_before_them_and_one_image_hits_the_cache():
    def ask(seed, **options):
        return cluster.client.generate([turn("x" * 40, noise(seed), "y" * 40)], **OPTIONS, **options)

    with start_cluster(vision_model()) as cluster:
        first, other, again = ask(1, return_token_ids=True), ask(2, return_token_ids=True), ask(1)
        assert first.prompt_token_ids == other.prompt_token_ids
        assert bits(first) == bits(again) != bits(other) == bits(ask(2, cache_salt="cold"))
        length = first.usage.prompt_tokens
        assert [own.usage.cached_tokens for own in (first, other, again)] == [0, 48, (length - 1) // 16 * 16]
        assert encoded_images(cluster) == 3  # the salt keeps the encoder's cache apart too
        assert cluster.client.generate(list(first.prompt_token_ids), **OPTIONS).usage.cached_tokens == 48


def test_requests_take_turns_when_there_is_room_for_only_one_s_rows(monkeypatch):
    monkeypatch.setattr(ImageFetcher.__init__, "__defaults__", (1,))
    with start_cluster(vision_model(), {"attention.max_batch_tokens": 32}) as cluster:
        fetcher = cluster.workers["attention-0"]._images
        held, after_step = [], fetcher.after_step
        fetcher.after_step = lambda: (held.append(len(fetcher._holds)), after_step())
        assert together(cluster) == expected("qwen3_vl_moe")
        assert max(held) == 1
        choices = list(cluster.client.stream([turn(noise(9))], **OPTIONS, n=3))
        assert sorted(reply.index for reply in choices if reply.finish_reason) == [0, 1, 2]
        assert encoded_images(cluster) == 5
        wait_for(lambda: not fetcher._holds)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", pytest.param("qwen3_5_moe", marks=SLOW)])
def test_a_prefill_pool_computes_images_and_no_sibling_shares_them(family):
    settings = {"prefill.workers": 2, "prefill.min_tokens": 16, "attention.workers": 2, "attention.split": 2}
    with start_cluster(vision_model(family), settings | {"attention.max_batch_tokens": 16}) as cluster:
        for (chat, options), wanted in zip(REQUESTS[:3], expected(family), strict=False):
            assert bits(cluster.client.generate(chat, **options)) == wanted
        wait_for(lambda: total(cluster, "prefill", "delivered_tokens") > 300)
        assert not total(cluster, "prefill", "failures")
        assert not total(cluster, "split", "shared_tokens")


@SLOW
def test_blocks_of_images_come_back_from_a_kv_tier_but_not_for_another_encoder(tmp_path):
    def cached_tokens(chat, **changes):
        with start_cluster(vision_model(), settings | changes) as cluster:
            reply = cluster.client.generate(chat, **OPTIONS)
            wait_for(lambda: not cluster.workers["attention-0"].measure().kv_tiers["ssd"].queued_blocks)
            return reply.usage.cached_tokens, bits(reply)

    settings = {"attention.kv_disk": "64MiB", "attention.kv_disk_path": tmp_path, "encoder.threads": 1}
    first = cached_tokens(chats()[0])
    assert cached_tokens(chats()[0]) == (80, first[1])
    assert cached_tokens([turn(noise(7, 44, 20), "What is this?")])[0] == 0
    assert cached_tokens(chats()[0], **{"encoder.threads": 2})[0] == 0


@SLOW
@pytest.mark.parametrize("method", ["suffix", "mtp", "draft"])
def test_speculation_changes_no_bit(method, tmp_path):
    folder = add_qwen_processor(write_predicting(tmp_path, "qwen3_5_moe")[0])
    requests = [(chat, options | {"max_tokens": 40, "logit_bias": {70: 90, 71: 90}}) for chat, options in REQUESTS]
    settings = {"speculation.method": method, "speculation.tokens": 3, "attention.max_batch_tokens": 32}
    settings |= {"speculation.draft_model": vision_model()} if method == "draft" else {}
    with start_cluster(folder, settings) as cluster:
        replies = list(map(bits, cluster.generate_all(requests)))
        assert total(cluster, "speculation", "accepted_tokens")
    assert replies == one_by_one(folder, requests, {"speculation.method": "off"})


@SLOW
@pytest.mark.parametrize("settings", [{"dtype": "bfloat16", "attention.kv_dtype": "int8"}, {"kernels": "reference"}])
def test_other_arithmetic_keeps_its_own_bits(settings):
    with start_cluster(vision_model(), settings | {"attention.max_batch_tokens": 13}) as cluster:
        assert together(cluster) == one_by_one(vision_model(), REQUESTS, settings)


@SLOW
def test_layers_that_stream_change_no_bit(cache_home, tmp_path):
    folder = write_vision(tmp_path / "model", "qwen3_vl_moe", num_hidden_layers=8)
    settings = {"attention.weights": "900KiB", "attention.max_batch_tokens": 32, "experts.workers": 1}
    with start_cluster(folder, settings) as cluster:
        assert together(cluster) == one_by_one(folder, REQUESTS)
        assert total(cluster, "dense", "streamed_layers")


@SLOW
def test_on_triton_s_kernels_with_graphs_it_matches_transformers(tmp_path, monkeypatch):
    use_triton(monkeypatch.setattr)
    folder = add_qwen_processor(write_hybrid(tmp_path, "qwen3_vl_moe", num_hidden_layers=2))
    settings = {"attention.max_batch_tokens": 8, "attention.max_running": 1, "peer_timeout_s": 200}
    with start_cluster(folder, settings | {"speculation.method": "off"}) as cluster:
        assert largest_difference(cluster.client, folder, [turn(noise(1, 12, 8))], tokens=3) < 1e-4


@SLOW
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "idefics3"])
def test_a_converted_checkpoint_keeps_its_tower(family, tmp_path):
    widths = {"moe_intermediate_size": 32} if family in QWENS else {"hidden_size": 96}
    source = write_vision(tmp_path / "source", family, **widths)
    convert(str(source), tmp_path / "int8", Options(bits=8, group_size=32))
    scores = []
    for folder in (source, tmp_path / "int8"):
        with start_cluster(folder) as cluster:
            scores.append(cluster.client.generate(chats()[0], max_tokens=1, prompt_logprobs=0).prompt_logprobs)
    errors = [abs(one.logprob - other.logprob) for one, other in zip(*scores, strict=True)]
    assert 0 < sum(errors) / len(errors) < 0.05
