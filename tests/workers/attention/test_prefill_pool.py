"""Prompts that a prefill worker computes have the bits that an attention worker gives them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic.protos.errors import ConfigError, DeadlineExceededError
from moesaic.workers.attention.prefill_server import PrefillServer
from tests.support.clusters import bits, local_layout, start_cluster, wait_for
from tests.support.exactness import REQUESTS, one_by_one
from tests.support.long_prompts import KINDS, OPTIONS, PROMPT, USUAL, expected, model, total
from tests.support.prediction_layers import write_predicting

POOLED_TOKENS = 384  # of the prompt: its whole blocks, but for the last few tokens
SLOW = pytest.mark.slow


def pooled(folder, **settings):
    return start_cluster(folder, USUAL | {"prefill.workers": 1, "prefill.min_tokens": 64} | settings)


def received(cluster):
    return cluster.workers["attention-0"].measure().kv_tiers["prefill"].hit_tokens


def hold_steps(cluster, after):
    """Stop the prefill worker's engine after so many steps, until the result is set."""
    may_go_on, steps = threading.Event(), []
    engine = cluster.workers["prefill-0"]._engine
    run = engine._run
    engine._run = lambda *step: (steps.append(1), len(steps) > after and may_go_on.wait(30), run(*step))[-1]
    cluster.callback(may_go_on.set)
    return may_go_on, steps


@pytest.mark.parametrize("kind", KINDS)
def test_the_pool_computes_a_long_prompt_and_no_cached_or_short_one(kind):
    with pooled(model(kind)) as cluster:
        for cached in (0, POOLED_TOKENS):
            reply = cluster.client.generate(PROMPT, **OPTIONS)
            assert (bits(reply), reply.usage.cached_tokens >= cached) == (expected(kind), True)
        cluster.client.generate(PROMPT[::-1][:63], max_tokens=1)
        assert received(cluster) == total(cluster, "prefill", "asked_tokens") == POOLED_TOKENS
        wait_for(lambda: total(cluster, "prefill", "delivered_tokens") == POOLED_TOKENS)
        wait_for(lambda: all(pool.free == pool.total for pool in cluster.workers["prefill-0"]._kv_tiers._cache.pools))


def test_what_the_pool_has_computed_does_not_count_as_cached():
    with pooled(model("full")) as cluster:
        assert cluster.client.generate(PROMPT, **OPTIONS).usage.cached_tokens == 0
        assert cluster.client.generate(PROMPT, **OPTIONS).usage.cached_tokens == 400


@pytest.mark.parametrize(
    "settings",
    [
        {"experts.workers": 2, "exchange.link": "shm"},
        {"experts.workers": 1, "exchange.link": "tcp", "experts.dram": "400KiB"},
        pytest.param({"experts.workers": 2, "exchange.link": "gloo"}, marks=SLOW),
        {"attention.workers": 2, "prefill.workers": 3, "attention.split": "auto"},
        {"attention.kv_cache": "1MiB"},
    ],
    ids=str,
)
def test_long_and_short_requests_together_keep_their_bits(settings, cache_home):
    requests = [*((PROMPT[start:], OPTIONS) for start in range(3)), *REQUESTS]
    with pooled(model("full"), **settings) as cluster:
        assert list(map(bits, cluster.generate_all(requests))) == one_by_one(model("full"), requests)
        assert total(cluster, "prefill", "asked_tokens") > 2 * POOLED_TOKENS
        assert not total(cluster, "prefill", "failures")


def test_prefill_workers_split_a_prompt_among_themselves():
    with pooled(model("recurrent"), **{"prefill.workers": 2, "attention.split": 2}) as cluster:
        assert bits(cluster.client.generate(PROMPT, **OPTIONS)) == expected("recurrent")
        assert (received(cluster), total(cluster, "split", "shared_tokens") > 150) == (POOLED_TOKENS, True)


def test_the_prediction_layers_cache_comes_with_the_blocks(tmp_path):
    folder = write_predicting(tmp_path, "glm4_moe")[0]
    with pooled(folder, **{"speculation.method": "mtp", "speculation.tokens": 2}) as cluster:
        assert [bits(cluster.client.generate(PROMPT, **OPTIONS))] == one_by_one(folder, [(PROMPT, OPTIONS)])
        assert received(cluster) == POOLED_TOKENS


def test_all_answers_to_a_prompt_wait_for_one_order():
    with pooled(model("full")) as cluster:
        list(cluster.client.stream(PROMPT, n=3, **OPTIONS))
        assert total(cluster, "prefill", "asked_tokens") == POOLED_TOKENS


def test_blocks_arrive_while_later_chunks_are_computed_and_other_streams_go_on():
    with pooled(model("full")) as cluster:
        may_go_on, _ = hold_steps(cluster, after=10)
        stream = cluster.client.stream(PROMPT, **OPTIONS)
        threading.Thread(target=list, args=(stream,), daemon=True).start()
        waiters = cluster.workers["attention-0"]._long_prompts.orders._waiters
        wait_for(lambda: [len(fetch.filled) for fetch in list(waiters)] == [10 * 12 // 16])
        assert len(cluster.client.generate([1, 2, 3], **OPTIONS).token_ids) == OPTIONS["max_tokens"]
        may_go_on.set()
        wait_for(lambda: received(cluster) == POOLED_TOKENS)
        cluster.wait_until_idle()


def test_a_backlog_in_the_pool_leaves_room_for_other_streams():
    requests = [(PROMPT[start:], OPTIONS) for start in range(8)]
    with (
        pooled(model("full"), **{"attention.kv_cache": "2MiB", "attention.max_running": 2}) as cluster,
        ThreadPoolExecutor(1) as other_thread,
    ):
        may_go_on, _ = hold_steps(cluster, after=0)
        replies = other_thread.submit(cluster.generate_all, requests)
        engine = cluster.workers["attention-0"]._engine
        wait_for(lambda: len(engine._scheduler.fetching) == len(requests))
        assert engine.load.total_blocks < len(requests) * POOLED_TOKENS / 16
        assert len(cluster.client.generate([1, 2, 3], max_tokens=300, ignore_eos=True).token_ids) == 300
        may_go_on.set()
        assert list(map(bits, replies.result())) == one_by_one(model("full"), requests)


def test_a_stream_takes_back_the_room_that_a_later_order_holds():
    with pooled(model("full"), **{"attention.kv_cache": "1MiB"}) as cluster, ThreadPoolExecutor(1) as other_thread:
        may_go_on, _ = hold_steps(cluster, after=3)
        engine = cluster.workers["attention-0"]._engine
        tokens = 16 * engine.load.total_blocks - 100
        reply = other_thread.submit(cluster.client.generate, PROMPT, **OPTIONS)
        wait_for(lambda: engine._scheduler.in_pool)
        assert len(cluster.client.generate([1, 2, 3], max_tokens=tokens, ignore_eos=True).token_ids) == tokens
        may_go_on.set()
        assert bits(reply.result()) == expected("full")
        assert (cluster.metric("num_preemptions_total"), total(cluster, "prefill", "failures")) == (0, 0)
        assert total(cluster, "prefill", "asked_tokens") > POOLED_TOKENS


def test_a_prefix_that_a_burst_shares_is_ordered_once():
    requests = [([*PROMPT[:380], first, *PROMPT[381:]], OPTIONS) for first in range(5)]
    with pooled(model("full")) as cluster:
        assert list(map(bits, cluster.generate_all(requests))) == one_by_one(model("full"), requests)
        assert total(cluster, "prefill", "asked_tokens") == POOLED_TOKENS


def test_a_cancel_reaches_the_prefill_worker():
    with pooled(model("full")) as cluster:
        may_go_on, steps = hold_steps(cluster, after=2)
        with pytest.raises(DeadlineExceededError):
            cluster.client.generate(PROMPT, timeout_s=1, **OPTIONS)
        cluster.wait_until_idle()
        server = cluster.workers["prefill-0"]._long_prompts.server
        wait_for(lambda: server._places._value == 256)
        may_go_on.set()
        wait_for(lambda: not cluster.workers["prefill-0"]._engine.load.running)
        assert 1 <= len(steps) <= 3  # of 33
        assert not total(cluster, "prefill", "failures")


@pytest.mark.parametrize("fault", ["ends", "falls silent"])
@pytest.mark.parametrize("kind", ["window", "latent", "recurrent"])
def test_an_attention_worker_computes_what_does_not_come(monkeypatch, kind, fault):
    send, is_over = PrefillServer._send, threading.Event()

    def send_some(*arguments):
        pieces = (piece for piece in send(*arguments) if piece.data)
        yield from (next(pieces) for _ in range(9))
        is_over.wait(30 if fault == "falls silent" else 0)

    monkeypatch.setattr(PrefillServer, "_send", send_some)
    with pooled(model(kind), peer_timeout_s=2) as cluster:
        cluster.callback(is_over.set)
        assert bits(cluster.client.generate(PROMPT, **OPTIONS)) == expected(kind)
        assert total(cluster, "prefill", "failures") == 1
        assert kind != "latent" or received(cluster) == 9 * 16


def test_it_needs_the_prefix_cache():
    with pytest.raises(ConfigError, match=r"prefill\.workers .* attention\.prefix_cache is false"):
        local_layout(model("full"), {"prefill.workers": 1, "attention.prefix_cache": False})
