"""One request cannot take the router down or hold up others, whatever its size."""

import json

import grpc
import pytest

from bench.harness.oversized_requests import CHAT, MALFORMED, oversized
from moesaic.router.client import InvalidRequestError, OverloadedError
from tests.support.raw_calls import send
from tests.support.scripted import FILLER, ScriptedCluster
from tests.support.tokenizers import write_chat_tokenizer

CONTEXT = 4096
SCORED = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 20}
KINDS = {kind.name: kind for kind in oversized(CONTEXT, word="a")}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ScriptedCluster(write_chat_tokenizer(tmp_path_factory.mktemp("chat"), "hermes"), context=CONTEXT) as cluster:
        yield cluster


def post(cluster, path, body):
    response = send(cluster, path, body).getresponse()
    return response.status, json.load(response)


@pytest.mark.parametrize("name", KINDS)
def test_a_request_just_past_a_limit_is_refused_with_that_limit(cluster, name):
    kind = KINDS[name]
    status, reply = post(cluster, kind.path, kind.body(kind.limit + 1))
    assert status in (400, 413)
    limit = CONTEXT if name == "tokens of a prompt" else kind.limit
    assert str(limit) in reply["error"]["message"].replace(",", "")


@pytest.mark.slow
def test_requests_far_past_the_limits_are_refused_while_another_stream_goes_on(scripted, folder):
    write_chat_tokenizer(folder, "hermes")
    cluster = scripted(context=CONTEXT)
    cluster.script.hold()
    bystander = cluster.client.stream("a", max_tokens=5)
    cluster.script.allow(1)
    tokens = list(next(bystander).token_ids)
    for kind in KINDS.values():
        if len(body := kind.body(4 * kind.limit)) <= 8 << 20:
            assert post(cluster, kind.path, body)[0] == 400, kind.name
    cluster.script.release()
    assert tokens + [token for reply in bystander for token in reply.token_ids] == [FILLER] * 5


@pytest.mark.parametrize(("path", "body"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_body_is_refused(cluster, path, body):
    assert post(cluster, path, body)[0] == 400


def test_a_pattern_that_fails_only_when_it_is_run_is_refused_before_it_reaches_a_worker(cluster):
    steps = cluster.script.steps
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        cluster.client.generate("a", json_schema={"type": "string", "pattern": "a?" * 2000}, max_tokens=8)
    assert cluster.script.steps == steps


def test_brackets_in_a_text_are_not_counted_as_json(cluster):
    body = {"prompt": "a", "max_tokens": 1, "user": '[{\\"' * 200_000}
    assert post(cluster, "/v1/completions", body)[0] == 200


def test_a_grpc_message_of_millions_of_parts_is_refused(cluster):
    empty_messages = b"\x12\x00" * 4_000_000
    with grpc.insecure_channel(cluster.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        next(channel.unary_stream("/moesaic.v1.Inference/Generate")(empty_messages))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_queue_holds_a_bounded_number_of_prompt_tokens(scripted):
    cluster = scripted(router={"max_prompt_tokens": 1000})
    cluster.script.hold()
    first = cluster.client.stream([5] * 1200, max_tokens=2)  # an empty queue takes any request
    cluster.script.allow(19)
    next(first)
    with pytest.raises(OverloadedError, match=r"router\.max_prompt_tokens is 1000"):
        cluster.client.generate([5] * 10, max_tokens=1)
    cluster.script.release()
    list(first)
    assert len(list(cluster.client.stream([5] * 900, max_tokens=1, n=8))) == 8


def test_a_whole_reply_past_its_limit_is_refused_and_can_be_streamed(cluster, monkeypatch):
    monkeypatch.setattr("moesaic.router.api.openai.responses.MAX_WHOLE_REPLY_BYTES", 20_000)
    body = SCORED | {"max_tokens": 100}
    status, reply = post(cluster, CHAT, body)
    assert (status, reply["error"]["param"]) == (400, "stream")
    assert send(cluster, CHAT, body | {"stream": True}).getresponse().read().endswith(b"[DONE]\n\n")


def test_large_unfinished_replies_have_a_total_that_leaves_small_ones_alone(cluster, monkeypatch):
    monkeypatch.setattr("moesaic.router.api.openai.responses.MAX_UNFINISHED_BYTES", 0)
    assert post(cluster, CHAT, SCORED | {"max_tokens": 200})[0] == 429
    assert post(cluster, CHAT, SCORED | {"max_tokens": 10})[0] == 200
