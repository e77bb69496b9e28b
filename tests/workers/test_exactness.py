"""A tiny model gives the same bits in any company, on any topology, however it is chunked, cached or preempted."""

import pytest
import torch

from moesaic.workers.attention.engine import Engine
from tests.support.checkpoints import write_granite
from tests.support.clusters import bits, start_cluster
from tests.support.exactness import REQUESTS, one_by_one


@pytest.fixture(
    scope="module",
    params=[pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16],
    ids=["float32", "bfloat16"],
)
def folder(request, tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("exact"), request.param)


@pytest.fixture(scope="module")
def alone(folder):
    return one_by_one(folder, REQUESTS)


SPLIT = [
    *({"experts.workers": workers} for workers in (2, 3, 5, 9)),
    {"attention.workers": 3, "experts.workers": 2},
    {"experts.workers": 2, "exchange.micro_batches": 4, "experts.threads": 3},
    {"experts.workers": 1, "exchange.micro_batches": 2},
    {"attention.workers": 2, "experts.workers": 2, "exchange.micro_batches": 3, "experts.threads": 1},
    {"attention.max_batch_tokens": 7, "attention.threads": 3, "experts.workers": 2},
    {"experts.dram": "150KiB", "attention.workers": 2, "experts.workers": 2, "exchange.micro_batches": 2},
]
LINKS = ["shm", "tcp", "gloo"]
# Every layout runs on every kind of link. The quick suite takes one kind for each, in turns.
LINKED = [
    pytest.param(settings | {"exchange.link": link}, marks=[] if link == LINKS[index % 3] else pytest.mark.slow)
    for index, settings in enumerate(SPLIT)
    for link in LINKS
]


@pytest.mark.parametrize("settings", [{"experts.workers": 0}, {"experts.dram": "200KiB"}, *LINKED], ids=str)
def test_a_batch_with_a_cold_and_a_warm_cache(folder, alone, settings, cache_home):
    with start_cluster(folder, settings) as cluster:
        cold, warm = cluster.generate_all(REQUESTS), cluster.generate_all(REQUESTS)
        prompt, options = max(REQUESTS[::3], key=lambda request: len(request[0]))
        assert cluster.client.generate(prompt, **options).usage.cached_tokens > 48
    assert list(map(bits, cold)) == list(map(bits, warm)) == alone


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_across_preemptions(folder, alone, prefix_cache, monkeypatch):
    def first_step(engine):  # so that they overlap, however slowly they arrive
        if not engine._origins:
            return
        while len(engine._origins) < 2 * len(REQUESTS):
            engine._inbox.get()()
        monkeypatch.undo()

    monkeypatch.setattr(Engine, "_step", first_step)
    with start_cluster(folder, {"attention.kv_cache": "370KB", "attention.prefix_cache": prefix_cache}) as cluster:
        assert list(map(bits, cluster.generate_all(REQUESTS * 2))) == alone * 2
        assert cluster.metric("num_preemptions_total") > 0
        cluster.wait_until_idle()


@pytest.mark.parametrize("link", LINKS)
def test_the_reference_kernels_are_exact_too(folder, link):
    requests, reference = (
        [(prompt[:30], options | {"max_tokens": 8}) for prompt, options in REQUESTS[:4]],
        {"kernels": "reference", "exchange.link": link},
    )
    expected = one_by_one(folder, requests, reference)
    with start_cluster(folder, reference | {"experts.workers": 3, "attention.max_batch_tokens": 11}) as cluster:
        assert list(map(bits, cluster.generate_all(requests))) == expected


@pytest.mark.parametrize("link", LINKS)
def test_the_compact_format_is_close_but_not_exact(tiny, link):
    def scores(settings):
        with start_cluster(tiny, {"experts.workers": 3, "exchange.link": link} | settings) as cluster:
            reply = cluster.client.generate(max(prompt for prompt, _ in REQUESTS), max_tokens=1, prompt_logprobs=0)
        return torch.tensor([entry.logprob for entry in reply.prompt_logprobs])

    assert 0 < (scores({"exchange.format": "compact", "exchange.micro_batches": 2}) - scores({})).abs().median() < 0.01


def test_planning_ahead_changes_no_bit(folder, alone, monkeypatch):
    monkeypatch.setattr(Engine, "on_launch", lambda engine: None)
    with start_cluster(folder) as cluster:
        assert list(map(bits, cluster.generate_all(REQUESTS))) == alone


def test_seeds_and_choices_give_different_answers_and_no_seed_a_fresh_one(tiny):
    options = {"max_tokens": 20, "ignore_eos": True, "temperature": 2}
    with start_cluster(tiny) as cluster:
        answers = [tuple(cluster.client.generate("a", seed=seed, **options).token_ids) for seed in (0, 1, None, None)]
        replies = list(cluster.client.stream("a", seed=0, n=3, **options))
    choices = [tuple(token for reply in replies if reply.index == i for token in reply.token_ids) for i in range(3)]
    assert choices[0] == answers[0]
    assert len({*answers, *choices}) == 6
