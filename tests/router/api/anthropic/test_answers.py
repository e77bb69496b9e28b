"""The answers of /v1/messages, whole and streamed."""

import itertools
import json

import anthropic
import pytest
from anthropic.types import Message, MessageTokensCount

from moesaic.router.api.anthropic import routes
from tests.support.anthropic_calls import anthropic_client, error_of, stream_events, strictly
from tests.support.chats import ARGUMENTS, HELLO
from tests.support.raw_calls import send
from tests.support.scripted import MODEL

FIND = {"name": "find", "input_schema": {"type": "object", "properties": {"q": {"type": "string"}}}}
CALL = f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>'
BODY = {"model": MODEL, "max_tokens": 300, "messages": HELLO}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, cluster):
    messages = anthropic_client(cluster).messages

    def whole(**fields):
        raw = messages.with_raw_response.create(**BODY | fields)
        strictly(Message, raw.http_response.json())
        return raw.parse()

    def streamed(**fields):
        with messages.stream(**BODY | fields) as stream:
            sent = json.loads(stream.response.request.content)
            assert list(stream_events(cluster, sent))[-1] == {"type": "message_stop"}
            return stream.get_final_message()

    return whole if request.param == "whole" else streamed


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_anthropic_package_finishes_a_conversation_with_a_tool(cluster, ask, display):
    fields = {"tools": [FIND], "system": "Be brief. " * 9, "thinking": {"type": "adaptive", "display": display}}
    cluster.says(f"<think>\nhm 猫\n</think>\n\nOne moment.\n{CALL}\n{CALL}")
    first = ask(**fields)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text) == ("hm 猫" if display == "summarized" else "", "One moment.")
    assert [(call.name, call.input) for call in calls] == [("find", json.loads(ARGUMENTS))] * 2
    assert (first.stop_reason, first.usage.output_tokens) == ("tool_use", len(cluster.script.tokens))
    assert first.usage.output_tokens_details.thinking_tokens > 0

    cluster.says("Found.")
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"r{n}"} for n, c in enumerate(calls)]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results[::-1]}]
    second = ask(messages=history, **fields)
    assert ([block.text for block in second.content], second.stop_reason) == (["Found."], "end_turn")
    assert "[assistant]hm 猫One moment.find" in cluster.prompt()
    assert cluster.prompt().endswith("[tool]r0</s>[tool]r1</s>[assistant]")
    assert prompt_tokens(second) == len(cluster.script.prompts[-1])
    assert second.usage.cache_read_input_tokens > 0.8 * prompt_tokens(first)


def test_the_stop_reason_says_why_the_answer_ended(cluster, ask):
    cluster.says("one, two; three")
    stopped = ask(stop_sequences=["never", "; "])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one, two", "stop_sequence", "; ")
    short = ask(max_tokens=3)
    assert (short.content[0].text, short.stop_reason, short.stop_sequence) == ("one", "max_tokens", None)
    cluster.says("")
    assert (ask().content, ask().stop_reason) == ([], "end_turn")


def test_a_last_assistant_message_is_continued(cluster, ask):
    cluster.says(" is blue.")
    message = ask(messages=[*HELLO, {"role": "assistant", "content": "The sky"}])
    assert (cluster.prompt(), message.content[0].text) == ("<s>[user]hi</s>[assistant]The sky", " is blue.")
    ask(messages=[*HELLO, {"role": "assistant", "content": ""}])
    assert cluster.prompt() == "<s>[user]hi</s>[assistant]"


def test_thinking_can_be_turned_off(cluster, ask):
    cluster.says("Yes.")
    assert [block.text for block in ask(thinking={"type": "disabled"}).content] == ["Yes."]
    assert cluster.prompt().endswith("<think></think>")


def test_a_call_that_is_cut_off_is_never_passed_on_as_whole(cluster):
    cluster.says(f"{CALL}\n{CALL}")
    counts = set()
    tokens = len(cluster.script.tokens)
    for max_tokens in (30, 50, tokens - 8, tokens - 1):
        body = BODY | {"tools": [FIND], "max_tokens": max_tokens}
        message = strictly(Message, json.load(send(cluster, "/v1/messages", body).getresponse()))
        assert all(block["input"] == json.loads(ARGUMENTS) for block in message["content"])
        events = list(stream_events(cluster, body))
        assert sum(event["type"] == "content_block_stop" for event in events) == len(message["content"])
        assert message["stop_reason"] == events[-2]["delta"]["stop_reason"] == "max_tokens"
        counts.add(len(message["content"]))
    assert counts == {0, 1, 2}


def test_events_come_in_anthropics_order_and_arguments_in_pieces(cluster):
    cluster.says(f"<think>hm</think>So.\n{CALL}")
    events = list(stream_events(cluster, BODY | {"tools": [FIND]}))
    steps = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [step for step, _ in itertools.groupby((event["type"], event.get("index")) for event in events)] == [
        ("message_start", None),
        *((step, index) for index in range(3) for step in steps),
        ("message_delta", None),
        ("message_stop", None),
    ]
    pieces = [event["delta"]["partial_json"] for event in events if "partial_json" in event.get("delta", ())]
    assert ("".join(pieces), len(pieces) > 5) == (ARGUMENTS, True)


def test_count_tokens_counts_what_the_model_would_read(cluster, ask):
    cluster.says("a")
    fields = {"system": "Be brief.", "tools": [FIND], "thinking": {"type": "disabled"}}
    raw = anthropic_client(cluster).messages.with_raw_response.count_tokens(model=MODEL, messages=HELLO, **fields)
    assert strictly(MessageTokensCount, raw.http_response.json()) == {"input_tokens": prompt_tokens(ask(**fields))}


def test_a_silent_stream_gets_pings_and_a_client_that_leaves_frees_its_request(scripted, monkeypatch):
    monkeypatch.setattr(routes, "PING_INTERVAL_S", 0.01)
    cluster = scripted()
    cluster.script.hold()
    connection = send(cluster, "/v1/messages", BODY | {"stream": True, "max_tokens": 1 << 19})
    with connection.getresponse() as response:
        assert response.readline() == b"event: ping\n"
    connection.close()
    cluster.script.release()
    cluster.wait_until_idle()


def test_a_stream_goes_on_when_its_worker_is_lost(scripted):
    cluster = scripted()
    cluster.script.hold()
    cluster.script.allow(3)
    events = stream_events(cluster, BODY | {"max_tokens": 20})
    seen = list(itertools.islice(events, 4))
    cluster.add_worker()
    cluster.services[0].close()
    seen += events
    assert len("".join(event["delta"]["text"] for event in seen if event["type"] == "content_block_delta")) == 20
    assert (seen[-2]["usage"]["output_tokens"], seen[-2]["delta"]["stop_reason"]) == (20, "max_tokens")


def test_a_stream_whose_last_worker_is_lost_ends_in_an_error(scripted):
    cluster = scripted(router={"recovery_timeout_s": 0.2})
    cluster.script.hold()
    cluster.script.allow(3)
    with anthropic_client(cluster).messages.stream(**BODY) as stream:
        next(stream.text_stream)
        raw = stream_events(cluster, BODY)
        cluster.services[0].close()
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            stream.until_done()
    assert list(raw)[-1]["type"] == "error"
    assert error_of(send(cluster, "/v1/messages", BODY))[:2] == (503, "overloaded_error")
