"""Accuracy and exactness on SmolLM2, a real dense model, in bfloat16."""

import pytest

from bench.harness.workload import Prompts
from moesaic.protos.errors import InvalidRequestError
from tests.support.accuracy import assert_as_close_to_float32_as_transformers, folder_or_skip
from tests.support.clusters import bits, start_cluster

pytestmark = [pytest.mark.real, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def folder():
    return folder_or_skip(MODEL, REVISION)


@pytest.fixture(scope="module")
def cluster(folder):
    with start_cluster(folder, {"model": MODEL}) as cluster:
        yield cluster


def test_it_gives_the_same_answer_over_grpc_and_http_and_ends_it(cluster):
    text = cluster.client.generate(QUESTION, max_tokens=200, temperature=0).text
    [choice] = cluster.openai().chat.completions.create(model=MODEL, messages=QUESTION, temperature=0).choices
    assert "Paris" in text
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_tools_are_refused_since_its_template_has_none(cluster):
    with pytest.raises(InvalidRequestError, match="template has no tool calls"):
        cluster.client.generate(QUESTION, tools=[{"function": {"name": "f"}}])


def test_alone_equals_in_a_batch_of_small_chunks(folder, cluster):
    options = {"max_tokens": 10, "ignore_eos": True, "logprobs": 5, "seed": 3}
    requests = [(prompt, options) for prompt in Prompts(folder, seed=0).take(6)]
    with start_cluster(folder, {"attention.max_batch_tokens": 53}) as chunked:
        batch = chunked.generate_all(requests)
    assert [bits(cluster.client.generate(prompt, **options)) for prompt, _ in requests] == list(map(bits, batch))


def test_bfloat16_is_as_close_to_float32_as_that_of_transformers(folder, cluster):
    assert_as_close_to_float32_as_transformers(folder, cluster, Prompts(folder, seed=1).take(8))
