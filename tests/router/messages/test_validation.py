"""Bad requests get INVALID_ARGUMENT with the cause, and harm nobody."""

import math

import grpc
import pytest

from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.router.client import FINISH_REASON_LENGTH, InvalidRequestError
from tests.support.scripted import FILLER, VOCAB_SIZE

BAD_REQUESTS = [
    ("", {}, "prompt is empty"),
    ([], {}, "prompt is empty"),
    ([{"content": "hi"}], {}, "needs a role"),
    ([5, -1], {}, "prompt holds token id -1"),
    ([5, VOCAB_SIZE], {}, f"prompt holds token id {VOCAB_SIZE}, but ids run from 0 to {VOCAB_SIZE - 1}"),
    ("a" * (9 << 20), {}, "the limit is 8,388,608"),
    *(("a", {"stop_token_ids": [bad]}, f"stop_token_ids holds token id {bad}") for bad in (-1, VOCAB_SIZE)),
    *(("a", {"logit_bias": {bad: 1}}, f"logit_bias holds token id {bad}") for bad in (-1, VOCAB_SIZE)),
    *(("a", {"logit_bias": {5: bad}}, "logit_bias of token 5") for bad in (math.nan, 101)),
    *(("a", {"max_tokens": bad}, f"max_tokens.* {bad}") for bad in (0, -1, 2**40)),
    *(
        ("a", {name: bad}, f"{name} must be")
        for name in ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
        for bad in (math.nan, math.inf, -math.inf, -2.5)
    ),
    *(("a", {name: bad}, f"{name} must be") for name in ("logprobs", "prompt_logprobs") for bad in (-1, 21)),
    *(("a", {name: 0}, f"{name} must be") for name in ("repetition_penalty", "n")),
    ("a", {"top_p": 1.5}, "top_p must be from 0 to 1, not 1.5"),
    ("a", {"top_k": -1}, "top_k must be"),
    ("a", {"n": 129}, "n must be from 1 to 128"),
    ("a", {"min_tokens": 3, "max_tokens": 2}, "min_tokens is 3"),
    ("a", {"priority": 101}, "priority must be from -100 to 100"),
    ([{"role": "user", "content": "a"}] * 16385, {}, "messages has 16,385 entries"),
    ("a", {"json_schema": {"description": "a" * (1 << 20)}}, "the schema has 1,048,595 bytes"),
    ("a", {"stop": [""]}, "length of a stop string"),
    ("a", {"stop": ["x"] * 65}, "stop has 65 strings"),
]


def test_bad_requests_are_refused_while_another_stream_goes_on(scripted):
    cluster = scripted()
    cluster.script.hold()
    bystander = cluster.client.stream("a", max_tokens=5)
    cluster.script.allow(1)
    tokens = list(next(bystander).token_ids)
    for prompt, options, cause in BAD_REQUESTS:
        with pytest.raises(InvalidRequestError, match=cause) as refusal:
            next(cluster.client.stream(prompt, **options))
        assert refusal.value.__cause__.code() == grpc.StatusCode.INVALID_ARGUMENT
    cluster.script.release()
    assert tokens + [token for reply in bystander for token in reply.token_ids] == [FILLER] * 5
    assert cluster.metric("requests_total", outcome="invalid") == len(BAD_REQUESTS)
    assert len(cluster.script.prompts) == 1


def test_two_prompts_in_one_request_are_refused(scripted):
    with (
        grpc.insecure_channel(scripted().address) as channel,
        pytest.raises(grpc.RpcError, match="prompt and token_ids"),
    ):
        next(InferenceStub(channel).Generate(GenerateRequest(prompt="a", token_ids=[5])))


def test_the_context_can_be_filled_but_not_passed(scripted):
    client = scripted(context=64).client
    for length, max_tokens, made in [(63, None, 1), (60, 4, 4), (5, 1, 1), (5, 2, 2)]:
        reply = client.generate([5] * length, max_tokens=max_tokens)
        assert (len(reply.token_ids), reply.finish_reason) == (made, FINISH_REASON_LENGTH)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, made)
    for length, max_tokens, numbers in [(64, None, "64 tokens plus 1 .* 64"), (60, 5, "60 tokens plus .* 5 .* 64")]:
        with pytest.raises(InvalidRequestError, match=numbers):
            next(client.stream([5] * length, max_tokens=max_tokens))


def test_a_request_that_can_never_fit_the_cache_is_refused_at_once(scripted):
    cluster = scripted(blocks=4)
    cluster.script.hold()
    with pytest.raises(InvalidRequestError, match=r"60 tokens plus .* 5 .* KV cache of 64"):
        cluster.client.generate([5] * 60, max_tokens=5)
    cluster.script.release()
    assert len(cluster.client.generate([5] * 60).token_ids) == 4


def test_n_answers_are_indexed_and_count_their_prompt_once(scripted):
    replies = list(scripted(workers=2).client.stream([5] * 7, n=3, max_tokens=4))
    assert sorted(reply.index for reply in replies) == [0] * 4 + [1] * 4 + [2] * 4
    assert sorted(reply.index for reply in replies if reply.finish_reason) == [0, 1, 2]
    assert [reply.HasField("usage") for reply in replies] == [False] * 11 + [True]
    assert (replies[-1].usage.prompt_tokens, replies[-1].usage.completion_tokens) == (7, 12)
