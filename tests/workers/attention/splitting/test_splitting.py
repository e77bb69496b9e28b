"""One request on several attention workers has the bits that it has on one."""

import threading

import pytest

from moesaic.protos.errors import ConfigError
from moesaic.workers.attention.cache import states
from moesaic.workers.attention.splitting import helper, payoff
from moesaic.workers.attention.splitting.guest import Guest
from moesaic.workers.attention.splitting.payoff import Payoff
from tests.support.checkpoints import write_granite
from tests.support.clusters import bits, local_layout, start_cluster, wait_for
from tests.support.dense import write_dense
from tests.support.exactness import REQUESTS, one_by_one
from tests.support.long_prompts import KINDS, OPTIONS, PROMPT, USUAL, expected, model, total

SLOW = pytest.mark.slow
WITHOUT_HEADS = ("sparse latent", "compressed", "n-grams")


def splitting(folder, workers=2, **settings):
    return start_cluster(folder, USUAL | {"attention.workers": workers, "attention.split": "auto"} | settings)


def await_all_blocks_free(cluster):
    pools = [pool for own in cluster.workers.values() if hasattr(own, "_engine") for pool in own._kv_tiers._cache.pools]
    wait_for(lambda: all(pool.free == pool.total for pool in pools))


@pytest.mark.parametrize("workers", [pytest.param(2, marks=SLOW), 3, pytest.param(4, marks=SLOW)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_degree_and_dimension_gives_the_same_bits(kind, workers):
    with splitting(model(kind), workers) as cluster:
        assert bits(cluster.client.generate(PROMPT, **OPTIONS)) == expected(kind)
        assert total(cluster, "split", "shared_tokens") > 0.7 * len(PROMPT) * (workers - 1) / workers
        heads = cluster.layout.deployment.separable_heads
        assert (heads == 1) == (kind in WITHOUT_HEADS)
        assert bool(total(cluster, "split", "shared_steps")) == any(not heads % own for own in range(2, workers + 1))
        await_all_blocks_free(cluster)
        again = cluster.client.generate(PROMPT, **OPTIONS)  # from what the helpers put into the owner's prefix cache
        assert (bits(again), again.usage.cached_tokens >= 384) == (expected(kind), True)


@pytest.mark.parametrize(
    "settings",
    [
        {"exchange.link": "shm", "experts.workers": 2, "exchange.micro_batches": 3},
        {"exchange.link": "tcp", "experts.workers": 1},
        pytest.param({"exchange.link": "gloo", "experts.workers": 1}, marks=SLOW),
        {"attention.prefix_cache": False},
        {"speculation.method": "suffix", "speculation.tokens": 3},
    ],
    ids=str,
)
def test_it_works_over_each_link_and_beside_other_features(settings):
    options = OPTIONS | {"logit_bias": dict.fromkeys([97, 98], 14), "max_tokens": 40}
    [alone] = one_by_one(model("recurrent"), [(PROMPT, options)], {"speculation.method": "off"})
    with splitting(model("recurrent"), 3, **settings) as cluster:
        assert bits(cluster.client.generate(PROMPT, **options)) == alone
        assert total(cluster, "split", "shared_tokens")
        assert total(cluster, "split", "shared_steps")


@pytest.mark.parametrize(
    "settings",
    [{"attention.kv_dtype": "int8"}, {"dtype": "bfloat16"}, pytest.param({"kernels": "reference"}, marks=SLOW)],
    ids=str,
)
@pytest.mark.parametrize("kind", ["full", "latent"])
def test_other_caches_and_kernel_sets_keep_their_bits_too(kind, settings):
    with splitting(model(kind), **settings) as cluster:
        assert bits(cluster.client.generate(PROMPT, **OPTIONS)) == expected(kind, **settings)
        is_separable = "dtype" in settings or (kind == "latent" and "attention.kv_dtype" in settings)
        assert bool(total(cluster, "split", "shared_steps")) == is_separable


def test_heads_go_to_four_workers(tmp_path):
    folder = write_granite(tmp_path, num_attention_heads=8, num_key_value_heads=4, hidden_size=64)
    with splitting(folder, 4) as cluster:
        assert [bits(cluster.client.generate(PROMPT, **OPTIONS))] == one_by_one(folder, [(PROMPT, OPTIONS)])
        owner = max(cluster.workers.values(), key=lambda own: own.measure().split.shared_steps)
        assert len(owner._long_prompts._splitter._team._links) == 3


def test_a_dense_model_is_split_too(tmp_path):
    folder = write_dense(tmp_path)
    with splitting(folder) as cluster:
        assert [bits(cluster.client.generate(PROMPT, **OPTIONS))] == one_by_one(folder, [(PROMPT, OPTIONS)])
        assert total(cluster, "split", "shared_tokens")


def test_routed_experts_and_scores_of_the_prompt_are_whole():
    def ask(cluster):
        routed = cluster.client.generate(PROMPT, return_routed_experts=True, **OPTIONS)
        return routed.routed_experts, bits(cluster.client.generate(PROMPT[::-1], prompt_logprobs=1, **OPTIONS))

    with start_cluster(model("full"), {"attention.routed_experts": True}) as cluster:
        alone = ask(cluster)
    with splitting(model("full"), 3, **{"attention.routed_experts": True}) as cluster:
        assert ask(cluster) == alone
        assert total(cluster, "split", "shared_tokens")


def test_a_range_ends_where_a_snapshot_is_due(monkeypatch):
    monkeypatch.setattr(states, "SNAPSHOT_TOKENS", 80)
    with splitting(model("recurrent"), 3) as cluster:
        cluster.client.generate(PROMPT, **OPTIONS)
        requests = [(PROMPT[: length + 5], OPTIONS) for length in (320, 240, 160)]
        replies = [cluster.client.generate(prompt, **options) for prompt, options in requests]
        assert [reply.usage.cached_tokens for reply in replies] == [320, 240, 160]
        assert list(map(bits, replies)) == one_by_one(model("recurrent"), requests)


def test_a_helper_catches_up_with_a_long_cached_prefix():
    with splitting(model("window")) as cluster:
        cluster.client.generate(PROMPT[:250], max_tokens=1)
        before = total(cluster, "split", "shared_tokens")
        assert bits(cluster.client.generate(PROMPT, **OPTIONS)) == expected("window")
        assert total(cluster, "split", "shared_tokens") > before + 50


@pytest.mark.parametrize("fault", ["hangs", "is cut off", "gets a job"])
@pytest.mark.parametrize("order", ["_compute_range", "_attend"])
@pytest.mark.parametrize("kind", ["window", pytest.param("latent", marks=SLOW), "recurrent"])
def test_a_helper_that_fails_in_mid_round_costs_only_its_part(monkeypatch, kind, order, fault):
    orders, carry_out, send, may_go_on = [], getattr(Guest, order), Guest._send, threading.Event()
    monkeypatch.setattr(Guest, order, lambda guest, *rest: (orders.append(guest), carry_out(guest, *rest)))
    monkeypatch.setattr(helper, "LEAST_REST_S", 0)
    monkeypatch.setattr(helper, "_REST_PER_WASTED_S", 0)

    def fail_once(guest, *rest):
        if len(orders) >= 3 and orders[2] is guest:
            orders[2] = None
            if fault == "hangs":
                may_go_on.wait(30)
            elif fault == "is cut off":
                guest.channel.close()
            else:
                guest._must_leave = lambda: True
        send(guest, *rest)

    monkeypatch.setattr(Guest, "_send", fail_once)
    with splitting(model(kind), 3, peer_timeout_s=4) as cluster:
        try:
            assert bits(cluster.client.generate(PROMPT, **OPTIONS)) == expected(kind)
        finally:
            may_go_on.set()
        assert total(cluster, "split", "lost_parts")
        assert not cluster.metric("interruptions_total")
        await_all_blocks_free(cluster)


def test_a_step_that_loses_an_expert_worker_runs_again_alone(monkeypatch):
    with splitting(model("recurrent"), 3, **{"experts.workers": 2}) as cluster:
        rounds, compute = [], Guest._compute_range

        def lose_experts(guest, *rest):
            rounds.append(guest)
            if len(rounds) == 5:
                cluster.workers["expert-0"]._server.close()
            compute(guest, *rest)

        monkeypatch.setattr(Guest, "_compute_range", lose_experts)
        assert bits(cluster.client.generate(PROMPT, **OPTIONS)) == expected("recurrent")


def test_many_requests_at_once_keep_their_bits_through_preemption():
    requests = [*REQUESTS, *((PROMPT[start:], OPTIONS) for start in range(4))]
    with splitting(model("full"), 3, **{"attention.kv_cache": "1MiB"}) as cluster:
        assert list(map(bits, cluster.generate_all(requests[::-1]))) == one_by_one(model("full"), requests[::-1])
        await_all_blocks_free(cluster)


def test_a_cancelled_request_frees_its_helpers():
    with splitting(model("full")) as cluster:
        stream = cluster.client.stream(PROMPT, **OPTIONS | {"max_tokens": 100})
        for _ in range(10):
            next(stream)
        stream.close()
        await_all_blocks_free(cluster)
        assert total(cluster, "split", "shared_steps")


def test_a_split_that_does_not_pay_is_given_up_until_the_context_has_grown(monkeypatch):
    monkeypatch.setattr(payoff, "_SHARED_STEPS", 8)
    judge = Payoff()
    for length in range(1000, 1003):
        assert not judge.is_worth_trying(length)
        judge.record(length, 1, 0.05, is_shared=False)
    for seconds in [0.06] * 7 + [0.04] + [0.06] * 8:
        assert judge.is_worth_trying(1003)
        judge.record(1003, 1, seconds, is_shared=True)
    for length in (1100, 1101, 1102, 1260, 1261, 1262):
        assert not judge.is_worth_trying(length)
        judge.record(length, 1, 0.07, is_shared=False)
    assert judge.is_worth_trying(1263)


def shared_steps(steps, alone_s, shared_s):
    """How many of a sequence's steps are split, if `alone_s` gives the time of each step without helpers."""
    judge, shared = Payoff(), 0
    for step in range(steps):
        is_shared = judge.is_worth_trying(16_000 + step)
        judge.record(16_000 + step, 1, shared_s if is_shared else alone_s(step), is_shared)
        shared += is_shared
    return shared


def test_a_split_that_beats_only_the_slow_steps_after_a_prefill_is_given_up(monkeypatch):
    monkeypatch.setattr(payoff, "_SHARED_STEPS", 8)
    assert shared_steps(1000, lambda step: 0.14 if step < 10 else 0.11, shared_s=0.13) == 16 + 8


def test_a_split_that_pays_keeps_nearly_all_steps():
    assert shared_steps(1000, lambda step: 0.11, shared_s=0.07) > 970


def test_a_drafting_model_is_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match=r"attention\.split cannot be combined with speculation\.method=draft"):
        local_layout(model("full"), {"attention.split": 2, "speculation.draft_model": write_dense(tmp_path)})
