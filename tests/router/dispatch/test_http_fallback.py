"""A fallback that is reached through OpenAI's API: another cluster's HTTP port, or a mock that behaves oddly."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import trustme

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from moesaic.router.client import Client, OverloadedError, UnavailableError
from moesaic.router.dispatch.fallback import other_server
from moesaic.router.messages import openai_stream
from moesaic.router.messages.join_replies import join_replies
from tests.support.anthropic_calls import anthropic_client
from tests.support.chats import ARGUMENTS, HELLO, TOOLS, parts
from tests.support.clusters import wait_for
from tests.support.mock_openai import CUT, DONE, MockServer, Reply, delta, event, json_reply, usage
from tests.support.raw_calls import health
from tests.support.scripted import ScriptedCluster
from tests.support.tokenizers import EOS, byte_level, chat_tokenizer, write_chat_tokenizer, write_tokenizer

KEY = "the-fallbacks-key"
HI = delta(content="Hi")
FIND = f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>'
PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
HISTORY = [
    {"role": "system", "content": "Be brief."},
    *HELLO,
    {
        "role": "assistant",
        "reasoning": "hm",
        "tool_calls": [{"id": "c1", "function": {"name": "find", "arguments": ARGUMENTS}}],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "found"},
]


def call(arguments, name=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}} | fields])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A cluster without workers, and the cluster whose HTTP port is its fallback."""
    folder = tmp_path_factory.mktemp("pair")
    write_chat_tokenizer(folder, "hermes", True, thinks=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.scripted.MODEL", "smaller")
        other = ScriptedCluster(folder)
    with other, ScriptedCluster(folder, 0, router={"fallback": FallbackSettings(url=f"{other.url}/v1")}) as cluster:
        yield cluster, other


@pytest.fixture(scope="module")
def shared_mock(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("mocked"), byte_level())
    with MockServer() as server:
        settings = FallbackSettings(url=f"{server.url}/?version=1", api_key=KEY, model="second")
        with ScriptedCluster(folder, 0, router={"fallback": settings}) as cluster:
            server.cluster, server.client, server.usual_answer = cluster, cluster.client, server.answer
            yield server


@pytest.fixture
def mock(shared_mock):
    """A mock server, with the `cluster` whose fallback it is, and that cluster's `client`."""
    shared_mock.answer = shared_mock.usual_answer
    shared_mock.received.clear()
    shared_mock.client_left.clear()
    return shared_mock


@pytest.mark.parametrize(
    ("prompt", "text", "options"),
    [
        (HELLO, f"<think>\nhm\n</think>\n\nOne 猫.\n{FIND}\n{PING}", {"tools": TOOLS}),
        (HELLO, PING, {"tools": TOOLS, "tool_choice": TOOLS[1], "parallel_tool_calls": False}),
        (HISTORY, "It is there.", {"tools": TOOLS, "n": 3, "seed": 1, "temperature": 0.5, "top_k": 5}),
        (HELLO, '{"a": 1}', {"json_schema": {"properties": {"a": {"type": "integer"}}}}),
        (HELLO, "yes", {"structured_outputs": {"choice": ["yes", "no"]}}),
        (HELLO, "hm</think>\n{}", {"json_schema": {"type": "object"}, "template_options": {"force": True}}),
        (HELLO, FIND, {"tools": TOOLS, "max_tokens": 35}),
        ("Once", " upon a time", {"max_tokens": 40, "stop": ["time"]}),
        ("Once", " more", {"max_tokens": 9, "ignore_eos": True}),
    ],
)
def test_another_cluster_gives_the_answer_that_it_gives_when_asked_directly(pair, prompt, text, options):
    cluster, other = pair
    other.script.tokens = [*chat_tokenizer("hermes", True).encode(text).ids, EOS]
    seen = []
    for client in (other.client, cluster.client):
        replies = list(client.stream(prompt, **options))
        answers = [join_replies(r for r in replies if r.index == index) for index in range(options.get("n", 1))]
        counts = replies[-1].usage
        seen.append(
            (
                [(parts(answer), answer.finish_reason, answer.stop_string) for answer in answers],
                (counts.prompt_tokens, counts.completion_tokens, counts.reasoning_tokens),
                (replies[0].model, replies[0].system_fingerprint, other.script.prompts[-1]),
            )
        )
    assert seen[0] == seen[1]
    assert not any(reply.token_ids for reply in replies)


def test_a_cancel_reaches_the_other_cluster(pair):
    cluster, other = pair
    other.script.tokens = []
    stream = cluster.client.stream(HELLO)
    next(stream)
    stream.close()
    wait_for(lambda: other.metric("requests_total", outcome="cancelled") == 1)


def test_a_request_is_passed_on_only_once(pair, scripted):
    outer = scripted(workers=0, router={"fallback": FallbackSettings(url=f"{pair[0].url}/v1")})
    with pytest.raises(UnavailableError, match="status 503: the cluster is still starting"):
        outer.client.generate(HELLO, max_tokens=1)


def test_every_api_gives_the_servers_answer_and_counts(mock):
    mock.answer = [HI, delta("stop"), usage(3, 2), DONE]
    client = mock.cluster.openai()
    whole = client.chat.completions.create(model="scripted", messages=HELLO)
    assert (whole.choices[0].message.content, whole.model, whole.usage.total_tokens) == ("Hi", "second", 5)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = client.completions.create(model="scripted", prompt="a", **streamed)
    assert last.usage.total_tokens == 5
    response = client.responses.create(model="scripted", input="hi")
    assert (response.output_text, response.usage.total_tokens) == ("Hi", 5)
    with anthropic_client(mock.cluster).messages.stream(model="scripted", messages=HELLO, max_tokens=9) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.usage.input_tokens, message.usage.output_tokens) == ("Hi", 3, 2)


def test_the_request_has_only_standard_fields_and_the_fallbacks_key(mock, monkeypatch):
    with MockServer() as proxy, Client(mock.cluster.address, api_key="the-clients-key") as client:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        reply = client.generate(HELLO, max_tokens=5, top_k=0, priority=3, stop="x", json_schema={"type": "array"})
    [received] = mock.received
    assert (reply.text, reply.model, reply.finish_reason) == ("Hi", "second", FINISH_REASON_STOP)
    assert received.path == "/v1/chat/completions?version=1"
    assert received.body == {
        "model": "second",
        "messages": HELLO,
        "max_tokens": 5,
        "stop": ["x"],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": {"type": "array"}, "strict": True},
        },
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (received.headers["authorization"], received.headers["x-moesaic-forwarded"]) == (f"Bearer {KEY}", "1")
    assert not proxy.received


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (HELLO, {"top_k": 5}, "may ignore top_k"),
        (HELLO, {"structured_outputs": {"regex": "a+"}}, "may ignore structured_outputs"),
        (HELLO, {"cache_salt": "mine"}, "may ignore cache_salt"),
        ("a", {"max_tokens": 5, "json_schema": {"type": "object"}}, "may ignore response_format"),
        ("a", {}, "without max_tokens"),
    ],
)
def test_a_request_that_might_be_misread_is_not_sent(mock, prompt, options, cause):
    with pytest.raises(UnavailableError, match=cause):
        mock.client.generate(prompt, **options)
    assert not mock.bodies


def test_a_request_that_is_not_sent_waits_for_a_worker_here(mock, scripted):
    cluster = scripted(router={"fallback": FallbackSettings(url=mock.url)})
    cluster.services[0].close()
    wait_for(lambda: health(cluster) == (False, False))
    assert cluster.client.generate(HELLO).model == "mock"  # the first that it lists
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(cluster.client.generate, "a", max_tokens=1, top_k=5)
        wait_for(lambda: waiting.done() or cluster.metric("num_requests_waiting") == 1)
        cluster.add_worker()
        assert waiting.result().model == "scripted"


@pytest.mark.parametrize(
    "stream",
    [
        [bytes([byte]) for byte in (delta(content="Hi") + delta("stop") + DONE).replace(b"\n", b"\r\n")],
        [b"\xef\xbb\xbf" + HI, b": alive\n\n", b"event: x\nid: 1\n", delta("stop")],
        [event({"choices": []}), delta(role="assistant", content=None), delta("eos", content="Hi"), delta("stop")],
        [b'data:{"choices":\ndata: [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}\r\r', DONE, CUT],
    ],
)
def test_every_spelling_of_a_stream_gives_the_same_answer(mock, stream):
    mock.answer = stream
    reply = mock.client.generate(HELLO)
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("Hi", FINISH_REASON_STOP, 1)


@pytest.mark.parametrize(
    "pieces",
    [
        [call('{"q"', "find", index=0, id="a"), call(": 1}", index=0), call("", "ping", index=1, id="b")],
        [call('{"q"', "find", index=0, id="a"), call(": 1}", "find", index=0, id="a"), call("{}", "ping", id="b")],
        [call('{"q": 1}', "find", index=0, id="a"), call({}, "ping", index=0, id="b")],
        [call('{"q": 1}', "find"), call("{}", "ping")],
    ],
)
def test_calls_come_out_numbered_and_whole_however_the_server_marks_them(mock, pieces):
    mock.answer = [delta(reasoning_content="hm"), *pieces, delta("stop"), DONE]
    reply = mock.client.generate(HELLO, tools=TOOLS)
    assert parts(reply) == ("hm", "", [("find", '{"q": 1}'), ("ping", "{}")])
    assert reply.finish_reason == FINISH_REASON_TOOL_CALLS
    assert len({call.id for call in reply.tool_calls} - {""}) == 2


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ([CUT], "broke the connection"),
        ([], "before the answer was whole"),
        ([DONE], "before the answer was whole"),
        ([delta("stop")[:-3]], "before the answer was whole"),
        ([delta("stop"), CUT], "broke the connection"),
        ([delta("abort"), DONE], "for the reason 'abort'"),
        ([delta("tool_calls"), DONE], "sent none"),
        ([event({"error": {"message": f"no\n{KEY}"}}), delta("stop"), DONE], r"with an error: no \[key\]"),
        ([b'error: {"message": "full"}\n\n', DONE], "with an error: full"),
        ([b"data: <html>\n\n"], "not a chunk"),
        ([delta(content="\ud800")], "not a chunk"),
        ([delta(index=1, content="x")], "not asked for"),
        ([delta("stop"), HI], "went on"),
        ([call('{"q', "find", id="a"), delta("tool_calls"), DONE], "not a JSON object"),
        ([call("", "find", index=0), call("", "ping", index=1), call("{}", index=0)], "mixed the pieces"),
        (itertools.repeat(b"x" * 100_000), "event of over 4 MiB"),
        (itertools.repeat(b"data: %b\n" % (b"x" * 100_000)), "event of over 4 MiB"),
        (itertools.chain([call("", "find")], itertools.repeat(call("x" * 100_000))), "tool call of over"),
    ],
)
def test_a_broken_stream_ends_with_an_error_and_no_finish_reason(mock, rest, cause):
    mock.answer = itertools.chain([HI], rest)
    replies = []
    with pytest.raises(UnavailableError, match=cause):
        replies.extend(mock.client.stream(HELLO))
    assert not any(reply.finish_reason for reply in replies)


def test_a_cut_stream_is_an_error_over_http_too(mock):
    mock.answer = [HI, CUT]
    with pytest.raises(openai.APIError, match="broke the connection"):
        list(mock.cluster.openai().chat.completions.create(model="scripted", messages=HELLO, stream=True))


def test_a_missing_answer_is_an_error(mock):
    with pytest.raises(UnavailableError, match="before the answer was whole"):
        list(mock.client.stream(HELLO, n=2))


def test_all_answers_are_counted_if_the_server_counts_only_one(mock):
    mock.answer = [HI, delta("length", index=1, content="Ho"), delta("length"), usage(3, 1), DONE]
    assert list(mock.client.stream(HELLO, n=2))[-1].usage.completion_tokens == 2


def test_a_stream_has_a_limit_in_bytes_and_in_silence(mock, monkeypatch):
    mock.answer = lambda _: itertools.chain([HI], itertools.repeat(b": %b\n\n" % (b"x" * 1000)))
    with monkeypatch.context() as patch:
        patch.setattr(openai_stream, "MAX_STREAM_BYTES", 1 << 20)
        with pytest.raises(UnavailableError, match="stream of over 1 MiB"):
            mock.client.generate(HELLO)
    assert mock.client_left.wait(30)
    monkeypatch.setattr(other_server, "SILENCE_TIMEOUT_S", 0.1)
    with pytest.raises(UnavailableError, match="is silent"):
        mock.client.generate(HELLO)
    mock.answer = lambda _: mock.closing.wait() and []
    monkeypatch.setattr(other_server, "ADMISSION_TIMEOUT_S", 0.1)
    with pytest.raises(UnavailableError, match="is silent"):
        mock.client.generate(HELLO)


@pytest.mark.parametrize(
    ("reply", "kind", "ending"),
    [
        (json_reply({"error": {"message": f"{KEY[:9]}*** is wrong"}}, 401), UnavailableError, "key (status 401)"),
        (json_reply({"detail": f"bad: Bearer {KEY}"}, 400), UnavailableError, "status 400: bad: Bearer [key]"),
        (json_reply({"error": "slow down"}, 429), OverloadedError, "status 429: slow down"),
        (Reply(itertools.repeat(b"x" * 100_000), 502), UnavailableError, "status 502: it gives no reason"),
        (json_reply({"choices": []}), UnavailableError, "does not stream its answer"),
    ],
)
def test_a_refusal_may_be_retried_and_shows_no_key(mock, reply, kind, ending):
    mock.answer = reply
    with pytest.raises(kind) as raised:
        mock.client.generate(HELLO)
    assert str(raised.value).endswith(ending)
    assert "version" not in str(raised.value)


def test_a_redirect_is_not_followed(mock):
    with MockServer() as elsewhere:
        mock.answer = json_reply({}, 307, Location=f"{elsewhere.url}/chat/completions")
        with pytest.raises(UnavailableError, match="status 307"):
            mock.client.generate(HELLO)
        assert not elsewhere.received


def test_the_servers_counts_are_reported_and_charged(mock, scripted):
    details = {"prompt_tokens_details": {"cached_tokens": 16}, "completion_tokens_details": None}
    mock.answer = [HI, delta("length"), usage(600, 500, **details), DONE]
    tenants = (Tenant("ann", "ann-key-1", tokens_per_minute=1000),)
    cluster = scripted(workers=0, router={"fallback": FallbackSettings(url=mock.url), "tenants": tenants})
    with Client(cluster.address, api_key="ann-key-1") as client:
        reply = client.generate(HELLO)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.cached_tokens) == (600, 500, 16)
        assert reply.finish_reason == FINISH_REASON_LENGTH
        with pytest.raises(OverloadedError, match="tokens_per_minute"):
            client.generate(HELLO)


def test_only_the_configured_authority_is_trusted(scripted, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with MockServer(authority=authority) as server:
        trusting = scripted(workers=0, router={"fallback": FallbackSettings(url=server.url, tls=tmp_path / "ca.pem")})
        assert trusting.client.generate(HELLO).text == "Hi"
        with pytest.raises(UnavailableError, match="certificate that is not trusted"):
            scripted(workers=0, router={"fallback": FallbackSettings(url=server.url)}).client.generate(HELLO)


def test_the_http_client_is_imported_only_if_it_is_needed():
    code = "import sys, moesaic.router.dispatch.fallback; sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
