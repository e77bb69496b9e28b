"""Accuracy and exactness on SmolLM2, a real dense model, in bfloat16."""

import pytest
import torch

from bench.harness.workload import Prompts
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.errors import CheckpointError, InvalidRequestError
from tests.support.checkpoints import reference_logprobs
from tests.support.clusters import bits, start_cluster

pytestmark = [pytest.mark.real, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def folder():
    try:
        return fetch_model(MODEL, REVISION).folder
    except CheckpointError as error:
        if "downloading it" not in str(error):
            raise
        pytest.skip(str(error))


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
    texts = Prompts(folder, seed=1).take(8)
    replies = cluster.generate_all([(text, {"max_tokens": 1, "prompt_logprobs": 1}) for text in texts])
    entries = [entry for reply in replies for entry in reply.prompt_logprobs[1:]]
    ours = torch.tensor([entry.logprob for entry in entries]), torch.tensor([own.top[0].token_id for own in entries])

    def of_transformers(dtype):
        rows = torch.cat([rows[:-1] for rows in reference_logprobs(folder, texts, dtype)])
        return rows[range(len(rows)), [entry.token_id for entry in entries]], rows.argmax(1)

    truth, theirs = of_transformers(torch.float32), of_transformers(torch.bfloat16)
    errors = [(logprobs - truth[0]).abs().mean().item() for logprobs, _ in (ours, theirs)]
    agreements = [(best == truth[1]).float().mean().item() for _, best in (ours, theirs)]
    print(f"Moesaic, then transformers: mean error {errors}, same likeliest token {agreements}")
    assert errors[0] <= errors[1]
    assert agreements[0] >= agreements[1]
