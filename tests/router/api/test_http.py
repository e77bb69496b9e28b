"""Refusals, failures and leaving, over HTTP."""

import re

import openai
import pytest

from tests.support.clusters import wait_for
from tests.support.raw_calls import refusal, send
from tests.support.scripted import MODEL, VOCAB_SIZE
from tests.support.tokenizers import ids

HELLO = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_COMPLETIONS = [
    *(({"prompt": prompt}, "prompt") for prompt in ("", [], [[]], ["a", ""], [1.5], ["a", 5], [[True]], 7, None)),
    ({"prompt": [5, VOCAB_SIZE]}, f"token id {VOCAB_SIZE}"),
    ({"prompt": [2**40]}, "32-bit"),
    ({"prompt": [5] * 60, "max_tokens": 5, "stream": True}, "60 tokens plus max_tokens of 5 exceeds the context of 64"),
    ({"prompt": ["a"] * 2049}, "2,049 entries"),
    ({"prompt": ["a"] * 17, "n": 128}, "2176 answers"),
    *(({"max_tokens": bad}, "max_tokens") for bad in (0, -1, 2**40, 2**70, "many", 1.5)),
    *(({"temperature": bad}, "temperature") for bad in (-1, float("nan"), float("inf"), "hot")),
    ({"prompt": ["a"] * 2000, "logit_bias": dict.fromkeys(range(9999), 1)}, "once for each prompt"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
    *(
        ({name: value}, f"'{name}' is not supported")
        for name, value in [("suffix", "x"), ("best_of", 2), ("use_beam_search", True)]
    ),
    ({"response_format": {"type": "xml"}}, "response_format"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
        "cannot be enforced.*colour",
    ),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
]
BAD_CHATS = [
    ({"messages": []}, "empty"),
    ({"messages": [0] * 2_000_000}, "messages has 2,000,000 entries"),
    ({"messages": "hi"}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"tools": [{"type": "web_search"}]}, "web_search"),
    ({"tools": [TOOL]}, "no tool calls in a supported format"),
    ({"tools": [TOOL, TOOL]}, "different names"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "names 'g'"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "'chat_template' cannot be set"),
    ({"audio": {"voice": "x"}}, "'audio' is not supported"),
]


def test_bad_input_is_a_400_that_names_the_cause(scripted):
    cluster = scripted(context=64)
    cases = [("/v1/completions", {"prompt": "a"} | body, cause) for body, cause in BAD_COMPLETIONS]
    cases += [("/v1/chat/completions", {"messages": HELLO} | body, cause) for body, cause in BAD_CHATS]
    cases += [
        ("/v1/completions", body, "JSON")
        for body in (b"", b"{", b"[]", b"\xff", b"[" * 10_000, b'{"prompt": "\\ud800"}')
    ]
    for path, body, cause in cases:
        status, message = refusal(send(cluster, path, body))
        assert (status, bool(re.search(cause, message))) == (400, True), (body, message)
    assert cluster.metric("requests_total", outcome="invalid") == len(cases)
    assert not cluster.script.prompts


def test_other_refusals_have_the_same_shape(scripted):
    cluster = scripted()
    assert refusal(send(cluster, "/v1/embeddings", {}))[0] == 404
    assert refusal(send(cluster, "/v1/completions", None, "GET"))[0] == 405
    assert refusal(send(cluster, "/v1/completions", {"model": "other", "prompt": "a"}))[0] == 404
    assert refusal(send(cluster, "/v1/completions", None, **{"Content-Length": str(1 << 40)}))[0] == 413
    assert refusal(send(cluster, "/v1/completions", (b" " * (1 << 20) for _ in range(9))))[0] == 413
    assert refusal(send(scripted(workers=0), "/v1/completions", {"prompt": "a"}))[0] == 503


def test_text_is_whole_and_stops_alike_streamed_or_not(scripted):
    cluster = scripted()
    cluster.script.tokens = ids("x 猫b🦊", "ok\n", "Ne", "xt: more")
    request = {"model": MODEL, "prompt": "a", "stop": "\nNext:", "max_tokens": 99}
    create = cluster.openai().completions.create
    assert (
        create(**request).choices[0].text
        == "".join(c.choices[0].text for c in create(**request, stream=True))
        == "x 猫b🦊ok"
    )
    events = send(cluster, "/v1/completions", request | {"stream": True}, Authorization="Bearer ").getresponse().read()
    assert events.endswith(b"\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_request(scripted, stream):
    cluster = scripted(max_requests=1)
    connection = send(cluster, "/v1/chat/completions", {"messages": HELLO, "stream": stream})
    wait_for(lambda: cluster.script.prompts)
    connection.close()
    wait_for(lambda: cluster.metric("requests_total", outcome="cancelled") == 1)
    cluster.wait_until_idle()
    assert cluster.client.generate("a", max_tokens=1).token_ids


def test_a_stream_that_is_cut_ends_in_an_error(scripted):
    cluster = scripted()
    stream = cluster.openai().chat.completions.create(model=MODEL, messages=HELLO, stream=True)
    next(stream)
    cluster.engines[0].fail("its experts are gone")
    with pytest.raises(openai.APIError, match="its experts are gone"):
        list(stream)


def test_a_full_queue_is_a_429_with_a_hint(scripted):
    cluster = scripted(max_requests=1)
    cluster.script.hold()
    create = cluster.openai().chat.completions.create
    with create(model=MODEL, messages=HELLO, stream=True), pytest.raises(openai.RateLimitError) as error:
        create(model=MODEL, messages=HELLO)
    assert error.value.response.headers["retry-after"] == "1"
