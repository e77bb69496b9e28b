"""Resuming as any gRPC client does it, against a scripted engine."""

import datetime
import itertools
import types

import grpc
import pytest

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CHANNEL_OPTIONS, Address
from moesaic.protos.worker_pb2 import ResumeToken
from moesaic.router.messages.build_request import build_request
from tests.support.chats import CALLS, HELLO, TOOLS
from tests.support.scripted import FILLER, VOCAB_SIZE
from tests.support.tokenizers import EOS, chat_tokenizer, ids, write_chat_tokenizer


def call(cluster, request, most=None):
    with grpc.insecure_channel(cluster.address, CHANNEL_OPTIONS) as channel:
        replies = list(itertools.islice(InferenceStub(channel).Generate(request, timeout=60), most))
    if replies and replies[-1].HasField("usage"):
        replies[-1].usage.cached_tokens = 0
    return replies


def resumed(request, replies):
    again = GenerateRequest()
    again.CopyFrom(request)
    again.model = replies[0].deployment
    again.resume.token = replies[0].resume_token
    for index in range(request.sampling.n or 1):
        again.resume.answers.add(token_ids=[t for reply in replies if reply.index == index for t in reply.token_ids])
    return again


def assert_resumes_at_every_reply(cluster, request, most=None):
    whole = call(cluster, request)
    for count in range(1, len(whole) + 1):
        assert call(cluster, resumed(request, whole[:count]), most) == whole[count:][:most], count
    return whole


def refusal(cluster, request):
    with pytest.raises(grpc.RpcError) as caught:
        call(cluster, request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": ["END!", "猫猫"]},
        {"stop": "EN", "min_tokens": 9, "include_stop_str_in_output": True},
        {"stop": "END!", "max_tokens": 15},
        {"stop_token_ids": ids("!"), "logprobs": 1, "return_token_ids": True},
    ],
)
def test_held_back_text_is_neither_lost_nor_doubled(scripted, options):
    cluster = scripted()
    cluster.script.tokens = [*ids("a猫 END? 猫END! b"), EOS]
    assert_resumes_at_every_reply(cluster, build_request("x", options))


@pytest.mark.parametrize(("style", "marker_tokens"), [("hermes", False), ("granite", True)])
def test_thoughts_and_calls_resume_at_every_token_with_the_same_ids(folder, scripted, style, marker_tokens):
    write_chat_tokenizer(folder, style, marker_tokens, thinks=True)
    cluster = scripted()
    text = f"<think>\nhm\n</think>\n\nOne <m>.\n{CALLS[style]}"
    cluster.script.tokens = [*chat_tokenizer(style, marker_tokens).encode(text).ids, EOS]
    whole = assert_resumes_at_every_reply(cluster, build_request(HELLO, {"tools": TOOLS, "stop": "<m>!"}), most=2)
    assert len({piece.id for reply in whole for piece in reply.tool_calls if piece.id}) == 2
    assert whole[-1].usage.reasoning_tokens


def test_a_stream_keeps_the_time_at_which_it_began(folder, scripted):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}{{ messages[0].content }}")
    cluster = scripted()
    assert_resumes_at_every_reply(cluster, build_request(HELLO, {"max_tokens": 3}))
    shown = cluster.client.detokenize(cluster.script.prompts[0]).removesuffix("hi")
    assert abs(datetime.datetime.fromisoformat(shown) - datetime.datetime.now()) < datetime.timedelta(hours=1)


def test_a_stream_keeps_its_length_though_the_next_workers_cache_is_larger(scripted):
    request = build_request("x", {})
    whole = call(scripted(blocks=2), request)
    assert call(scripted(), resumed(request, whole[:5])) == whole[5:]


def test_a_stream_goes_back_to_the_worker_that_has_its_tokens_cached(scripted):
    cluster = scripted(workers=2)
    request = build_request("x", {"max_tokens": 4})
    request = resumed(request, call(cluster, request)[:2])
    assert ResumeToken.FromString(request.resume.token).workers in (["attention-0"], ["attention-1"])
    for number in (0, 1):
        token = ResumeToken.FromString(request.resume.token)
        token.workers[:] = ["gone", f"attention-{number}"]
        request.resume.token = token.SerializeToString()
        steps = cluster.scripts[1 - number].steps
        assert (len(call(cluster, request)), cluster.scripts[1 - number].steps) == (2, steps)


@pytest.fixture
def cut(scripted):
    cluster = scripted(context=64)
    request = build_request("x", {"max_tokens": 8, "stop": "!"})
    return types.SimpleNamespace(cluster=cluster, request=resumed(request, call(cluster, request)[:2]))


def with_token(request, **fields):
    token = ResumeToken.FromString(request.resume.token)
    for name, value in fields.items():
        setattr(token, name, value)
    request.resume.token = token.SerializeToString()


def test_what_does_not_fit_the_stream_is_refused_with_the_cause(cut):
    def add(*tokens):
        return lambda request: request.resume.answers[0].token_ids.extend(tokens)

    def with_length(max_tokens):
        return lambda request: (request.sampling.ClearField("max_tokens"), with_token(request, max_tokens=max_tokens))

    changes = [
        (add(VOCAB_SIZE), "ids run from 0 to 270"),
        (add(-1), "ids run from 0 to 270"),
        (add(*[FILLER] * 7), "has 9 tokens, and max_tokens is 8"),
        (add(EOS, FILLER), "tokens after its end"),
        (add(*ids("!a")), "tokens after its end"),
        (lambda request: request.resume.answers.add(), "resume.answers has 2"),
        (lambda request: request.resume.ClearField("answers"), "resume.answers has 0"),
        (lambda request: setattr(request.resume.answers[0], "prompt_logprobs", 1), "must be 0, not 1"),
        (lambda request: setattr(request.resume.answers[0], "routed_tokens", -1), "must be 0, not -1"),
        (lambda request: setattr(request.resume, "token", b""), "not the resume_token of a reply"),
        (lambda request: setattr(request.resume, "token", b"\xff\xff"), "not the resume_token of a reply"),
        (lambda request: setattr(request.resume, "token", bytes(9000)), "the limit is 8,192"),
        (lambda request: setattr(request, "prompt", "y"), "not those that it began with"),
        (lambda request: setattr(request.sampling, "temperature", 0.5), "not those that it began with"),
        (lambda request: with_token(request, time="noon"), "not the resume_token of a reply"),
        (lambda request: with_token(request, version=2), "from a later release"),
        (lambda request: with_token(request, deployment="scripted@2"), "began on the deployment 'scripted@2'"),
        (lambda request: with_token(request, system_fingerprint="fp_1"), "began with the system_fingerprint 'fp_1'"),
        (with_length(64), "maximum context length is 64"),
        (with_length(-1), "not the resume_token of a reply"),
    ]
    for change, cause in changes:
        request = GenerateRequest()
        request.CopyFrom(cut.request)
        change(request)
        assert cause in refusal(cut.cluster, request)
    assert len(call(cut.cluster, cut.request)) == 6
    cut.cluster.wait_until_idle()


def test_there_is_a_limit_on_the_tokens_of_all_answers(scripted):
    cluster = scripted()
    cluster.script.tokens = [FILLER, EOS]
    request = build_request("x", {"n": 2})
    request = resumed(request, call(cluster, request)[:1])
    for answer in request.resume.answers:
        answer.token_ids.extend([FILLER] * 600_000)
    assert "the limit is 1,048,576" in refusal(cluster, request)


def test_tokens_that_the_grammar_forbids_reach_no_worker(scripted):
    cluster = scripted()
    cluster.script.tokens = [*ids("[1, 2]"), EOS]
    request = build_request("x", {"json_schema": {"type": "array"}})
    request = resumed(request, assert_resumes_at_every_reply(cluster, request)[:2])
    request.resume.answers[0].token_ids.extend(ids("}"))
    steps = cluster.script.steps
    assert "do not allow the tokens of answer 0" in refusal(cluster, request)
    assert (cluster.script.steps, cluster.metric("interruptions_total")) == (steps, 0)


def test_a_worker_replays_a_slow_grammar_in_turns(scripted, monkeypatch):
    monkeypatch.setattr("moesaic.workers.attention.grammars.compiler._SLOW_S", -1)
    cluster = scripted()
    cluster.script.tokens = [*ids("[1, 2]"), EOS]
    assert_resumes_at_every_reply(cluster, build_request("x", {"json_schema": {"type": "array"}}))


def test_a_resumed_request_never_goes_to_the_fallback(scripted):
    other = scripted()
    request = build_request("x", {"max_tokens": 4})
    request = resumed(request, call(other, request)[:2])
    fallback = FallbackSettings(Address(*other.router.grpc_address))
    with pytest.raises(grpc.RpcError, match="still starting"):
        call(scripted(workers=0, router={"fallback": fallback}), request)
