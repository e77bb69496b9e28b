"""Accuracy and exactness on the real Granite, in bfloat16."""

import contextlib
import gc
import itertools
import json
from functools import partial

import pytest

from bench.harness.workload import Prompts
from moesaic.cluster.config.schema import DEFAULT_MODEL
from tests.support.accuracy import assert_as_close_to_float32_as_transformers, folder_or_skip
from tests.support.clusters import bits, start_cluster

pytestmark = [pytest.mark.real, pytest.mark.slow, pytest.mark.timeout(1200)]

OPTIONS = {"max_tokens": 10, "ignore_eos": True, "logprobs": 5}
BLOCK_BYTES = 768 << 10


@pytest.fixture(scope="module")
def folder():
    return folder_or_skip(DEFAULT_MODEL)


@pytest.fixture(autouse=True)
def _free_weights():
    yield
    gc.collect()


@pytest.fixture(scope="module")
def requests(folder):
    prompts = Prompts(folder, seed=0).take(32)
    styles = [{"temperature": 0}, {"seed": 3, "top_p": 0.95}]
    return [(prompt[: 140 if i == 0 else 3 + i * 7 % 20], OPTIONS | styles[i % 2]) for i, prompt in enumerate(prompts)]


@pytest.fixture(scope="module")
def colocated(folder):
    with start_cluster(folder) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def batch(colocated, requests):
    """The 32 requests at once, colocated, in chunks of 512 tokens, with a cold cache."""
    replies = colocated.generate_all(requests)
    assert not any(reply.usage.cached_tokens for reply in replies)
    return replies


def test_alone_equals_in_a_batch(folder, requests, batch):
    with start_cluster(folder) as cluster:
        assert [bits(cluster.client.generate(prompt, **options)) for prompt, options in requests[:4]] == [
            bits(reply) for reply in batch[:4]
        ]


def test_a_warm_cache_changes_nothing(colocated, requests, batch):
    warm = colocated.generate_all(requests[:8])
    assert warm[0].usage.cached_tokens == 112
    assert list(map(bits, warm)) == list(map(bits, batch[:8]))


def test_prefilling_an_answer_gives_the_bits_that_decoding_gave(colocated, requests, batch):
    (prompt, _), reply = requests[0], batch[0]
    scored = colocated.client.generate([*prompt, *reply.token_ids], max_tokens=1, prompt_logprobs=5)
    assert scored.prompt_logprobs[len(prompt) :] == list(reply.logprobs)


def test_two_expert_workers_and_small_chunks_change_nothing(folder, requests, batch):
    with start_cluster(
        folder, {"experts.workers": 2, "attention.max_batch_tokens": 53, "exchange.micro_batches": 2}
    ) as cluster:
        assert list(map(bits, cluster.generate_all(requests[:8]))) == list(map(bits, batch[:8]))


def test_three_expert_workers_and_preemption_change_nothing(folder, colocated, requests):
    def choices(cluster):
        # All five are admitted with one block each and grow to three, which a pool of ten cannot hold.
        replies = list(cluster.client.stream(requests[0][0][:16], **OPTIONS | {"n": 5, "seed": 1, "max_tokens": 28}))
        return [[entry for reply in replies if reply.index == i for entry in reply.logprobs] for i in range(5)]

    settings = {
        "experts.workers": 3,
        "exchange.link": "gloo",
        "attention.kv_cache": 10 * BLOCK_BYTES,
        "attention.prefix_cache": False,
    }
    with start_cluster(folder, settings) as cluster:
        preempted = choices(cluster)
        assert cluster.metric("num_preemptions_total") > 0
    assert preempted == choices(colocated)
    assert list(map(len, preempted)) == [28] * 5


@pytest.mark.parametrize(("workers", "budget"), [(0, "576MiB"), (2, "115MiB")], ids=["25%", "10% on two workers"])
def test_experts_from_the_ssd_change_nothing(folder, requests, batch, cache_home, workers, budget):
    (prompt, options), whole = requests[1], batch[1]
    with start_cluster(folder, {"experts.workers": workers, "experts.dram": budget}) as cluster:
        assert bits(cluster.client.generate(prompt, **options)) == bits(whole)


def test_it_answers_a_question(colocated):
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    with contextlib.closing(colocated.client.stream(question, max_tokens=100, temperature=0)) as stream:
        assert any("scatter" in text for text in itertools.accumulate(reply.text for reply in stream))


def test_it_calls_a_tool_and_uses_the_result(colocated):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [
        {
            "type": "function",
            "function": {
                "name": "get_weather",
                "description": "Get the current weather in a city",
                "parameters": parameters,
            },
        }
    ]
    messages = [{"role": "user", "content": "What is the weather in Boston now?"}]
    create = partial(
        colocated.openai().chat.completions.create, model=DEFAULT_MODEL, tools=tools, temperature=0, max_tokens=32
    )
    message = create(messages=messages).choices[0].message
    [call] = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    assert "17" in create(messages=[*messages, message, result]).choices[0].message.content


def test_bfloat16_is_as_close_to_float32_as_that_of_transformers(folder, colocated):
    assert_as_close_to_float32_as_transformers(folder, colocated, Prompts(folder, seed=1).take(4))
