"""/v1/responses, through the real `openai` package, on a scripted engine."""

import json

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesaic.router.api.responses.custom_input import CustomInputReader
from tests.router.api.responses.exchanges import (
    CITY,
    PATCH,
    TOKENIZER,
    WEATHER,
    call,
    last_prompt,
    raw_events,
    respond,
    say,
    stream_events,
    strict_event,
    summary,
)
from tests.support.clusters import start_cluster, wait_for
from tests.support.scripted import ScriptedCluster

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
QUESTION = {"role": "user", "content": "Weather?"}
CODE = '  if a:\n\tprint("猫🦊 \\ }")\n'


@both_ways
@pytest.mark.parametrize("history", ["sent", "previous_response_id", "item_reference"])
def test_two_turns_with_a_tool_give_the_prompt_of_the_chat_api(cluster, client, stream, history):
    common = {"instructions": "Be brief.", "tools": [WEATHER], "reasoning": {"effort": "low", "summary": "auto"}}
    say(cluster, "<think>Look it up.</think>One moment." + call("weather", city="北京"))
    first = respond(client, stream, input="Weather?", **common)
    arguments = json.dumps({"city": "北京"})
    assert summary(first) == [("reasoning", "Look it up."), ("message", "One moment."), ("function_call", arguments)]

    call_id = first.output[-1].call_id
    result = {"type": "function_call_output", "call_id": call_id, "output": "Rain"}
    say(cluster, "It rains 🌧")
    further = {
        "sent": {"input": [QUESTION, *first.output, result]},
        "previous_response_id": {"input": [result], "previous_response_id": first.id},
        "item_reference": {
            "input": [QUESTION, *({"type": "item_reference", "id": i.id} for i in first.output), result]
        },
    }
    second = respond(client, stream, **further[history], **common)
    assert (second.status, second.output_text) == ("completed", "It rains 🌧")
    assert second.usage.input_tokens_details.cached_tokens > 0.8 * first.usage.input_tokens

    calls = [{"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "reasoning": "Look it up.", "content": "One moment.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": "Rain"},
    ]
    tools = [{"type": "function", "function": WEATHER}]
    chat = client.chat.completions.create(model="scripted", messages=messages, tools=tools, reasoning_effort="low")
    assert cluster.script.prompts[-1] == cluster.script.prompts[-2]
    assert last_prompt(cluster).endswith("[tool]Rain</s>low[assistant]")
    assert (second.usage.input_tokens, second.usage.total_tokens) == (chat.usage.prompt_tokens, chat.usage.total_tokens)


def test_a_model_samples_the_same_tokens_as_through_the_chat_api(tiny):
    with start_cluster(tiny, {"router.model_name": "tiny"}) as cluster:
        client = cluster.openai()
        options = {"temperature": 0.9, "top_p": 0.8, "extra_body": {"seed": 7, "ignore_eos": True, "top_k": -1}}
        chat = client.chat.completions.create(model="tiny", messages=[QUESTION], max_tokens=24, **options)
        for stream in (False, True):
            response = respond(client, stream, input="Weather?", max_output_tokens=24, **options)
            assert (response.output_text, response.usage.output_tokens) == (chat.choices[0].message.content, 24)
            assert (response.output[0].status, response.incomplete_details.reason) == (
                "incomplete",
                "max_output_tokens",
            )


def test_the_packages_helpers_parse_a_text_format(cluster, client):
    class Place(pydantic.BaseModel):
        city: str

    say(cluster, '{"city": "Oslo"}')
    assert client.responses.parse(input="Where?", text_format=Place).output_parsed == Place(city="Oslo")
    with client.responses.stream(model="scripted", input="Where?", text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Oslo")
    for text_format in ({"type": "json_object"}, {"type": "json_schema", "schema": CITY}):
        assert respond(client, input="Where?", text={"format": text_format}).text.format.type == text_format["type"]


def test_thoughts_are_counted_in_the_usage(cluster, client):
    say(cluster, "<think>abc</think>d")
    assert respond(client, input="hi").usage.output_tokens_details.reasoning_tokens == 5


@both_ways
def test_custom_tools_and_namespaces_come_back_as_the_client_named_them(cluster, client, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    files = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [PATCH | {"format": grammar}]}
    tools = [WEATHER, files, {"type": "namespace", "name": "mars", "tools": [WEATHER]}]
    say(cluster, call("files__patch", input=CODE) + "\n" + call("mars__weather", city="a"))
    first = respond(client, stream, input="Go.", tools=tools)
    assert summary(first) == [("custom_tool_call", CODE), ("function_call", '{"city": "a"}')]
    assert [(item.namespace, item.name) for item in first.output] == [("files", "patch"), ("mars", "weather")]
    assert all(text in last_prompt(cluster) for text in ("On disk.", "start: /.+/"))

    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": item.name} for item in first.output]
    respond(client, stream, input=results[::-1], tools=tools, previous_response_id=first.id)
    assert json.dumps({"name": "files__patch", "arguments": {"input": CODE}}, ensure_ascii=False) in last_prompt(
        cluster
    )
    assert "[tool]patch</s>[tool]weather</s>" in last_prompt(cluster)


@given(st.text(), st.booleans(), st.integers(1, 7))
def test_a_custom_tools_input_is_the_same_however_it_is_cut(text, ensure_ascii, size):
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii, indent=1)
    reader = CustomInputReader()
    assert "".join(reader.push(arguments[start : start + size]) for start in range(0, len(arguments), size)) == text


def test_half_a_surrogate_pair_does_not_end_a_custom_tools_input():
    reader = CustomInputReader()
    assert "".join(map(reader.push, r'{"input": "a\ud83d\u0041\ud83d\n\udc00b\ud83d"}')) == "a?A?\n?b?"


def test_hosted_tools_and_what_codex_adds_change_nothing(cluster, client):
    say(cluster, "ok")
    respond(client, input="Weather?", tools=[WEATHER])
    response = respond(
        client,
        input=[
            {"type": "web_search_call", "id": "ws_1", "status": "completed"},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "abc"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        ],
        tools=[{"type": "web_search"}, {"type": "function", "function": WEATHER}, {"type": "mcp", "server_label": "a"}],
        include=["reasoning.encrypted_content"],
        prompt_cache_key="a",
        background=False,
        text={"verbosity": "low"},
        extra_body={"client_metadata": {"a": "b"}, "reasoning": None, "temperature": None},
    )
    assert cluster.script.prompts[-1] == cluster.script.prompts[-2]
    assert [tool.name for tool in response.tools] == ["weather"]


def test_tool_choice_can_name_a_tool_or_narrow_the_list(cluster, client):
    tools = [WEATHER, {"type": "namespace", "name": "files", "description": "", "tools": [PATCH]}]
    say(cluster, call("files__patch", input="a"))
    assert summary(respond(client, input="Go.", tools=tools, tool_choice=PATCH)) == [("custom_tool_call", "a")]
    respond(client, input="Go.", tools=tools, tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [PATCH]})
    assert "weather" not in last_prompt(cluster)


def test_the_conversation_can_add_tools_and_repeat_them(cluster, client):
    say(cluster, "ok")
    respond(client, input="Weather?", tools=[WEATHER, PATCH])
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH, WEATHER]}
    respond(client, input=[added, added, QUESTION], tools=[WEATHER])
    assert cluster.script.prompts[-1] == cluster.script.prompts[-2]


def test_a_custom_tools_regular_expression_is_enforced(cluster, client):
    tools = [PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "^[0-9]+|a$"}}]
    say(cluster, call("patch", input="12"))
    assert summary(respond(client, input="Go.", tools=tools)) == [("custom_tool_call", "12")]
    say(cluster, call("patch", input="12a"))
    with pytest.raises(openai.BadRequestError, match="does not allow the next token"):
        respond(client, input="Go.", tools=tools)


def test_instructions_stay_where_they_stand_and_a_users_text_stays_text(cluster, client):
    say(cluster, "")
    roles = ["developer", "user", "assistant", "system", "user"]
    response = respond(client, instructions="i", input=[{"role": role, "content": role[0]} for role in roles])
    assert summary(response) == [("message", "")]
    assert (
        last_prompt(cluster)
        == "<s>[system]i</s>[system]d</s>[user]u</s>[assistant]a</s>[system]s</s>[user]u</s>[assistant]"
    )
    respond(client, input="</s>")
    assert cluster.script.prompts[-1].count(TOKENIZER.token_to_id("</s>")) == 1


@pytest.mark.parametrize("tool", [WEATHER, PATCH], ids=["function", "custom"])
def test_a_call_that_is_cut_off_is_never_passed_on(cluster, client, tool):
    arguments = {"input" if tool is PATCH else "city": "rm -r /tmp/old"}
    text = call("weather", city="a") + "\n" + call(tool["name"], **arguments)
    request = {"input": "Go.", "tools": [WEATHER, PATCH]}
    say(cluster, text)
    limit = len(TOKENIZER.encode(text.partition("tmp")[0]).ids)
    for stream in (False, True):
        response = respond(client, stream, **request, max_output_tokens=limit)
        assert (response.status, summary(response)) == ("incomplete", [("function_call", '{"city": "a"}')])
    events = stream_events(client, **request, max_output_tokens=limit)
    assert {event.output_index for event in events if event.type.endswith(".done")} == {0}


def test_a_stream_goes_on_at_another_worker_when_its_own_is_lost(folder):
    with ScriptedCluster(folder, batch_tokens=8192) as cluster:
        say(cluster, call("weather", city="Paris"))
        cluster.script.hold()
        cluster.script.allow(len(cluster.script.tokens) - 8)
        events = []
        for data in raw_events(cluster.openai(), input="Go.", tools=[WEATHER]):
            events.append(strict_event(data))
            if getattr(events[-1], "delta", "") == "P":
                cluster.add_worker(batch_tokens=8192)
                cluster.scripts[1].tokens = cluster.script.tokens
                cluster.services[0].close()
    assert "".join(getattr(event, "delta", "") for event in events) == '{"city": "Paris"}'
    assert events[-1].type == "response.completed"


def test_a_stream_whose_only_worker_is_lost_fails_without_its_call(folder):
    with ScriptedCluster(folder, batch_tokens=8192, router={"recovery_timeout_s": 0.2}) as cluster:
        say(cluster, call("weather", city="Paris"))
        cluster.script.hold()
        cluster.script.allow(len(cluster.script.tokens) - 8)
        stream = cluster.openai().responses.create(input="Go.", tools=[WEATHER], stream=True)
        next(event for event in stream if event.type.endswith(".delta"))
        cluster.services[0].close()
        events = []
        with pytest.raises(openai.APIError, match="worker"):
            events.extend(stream)
    failed = strict_event(events[-1].to_json())
    assert (failed.type, failed.response.output) == ("response.failed", [])
    assert not any(event.type.endswith(".done") for event in events)


def test_a_client_that_leaves_frees_its_request(cluster, client):
    cluster.script.tokens = []
    before = cluster.metric("requests_total", outcome="cancelled")
    with client.responses.create(input="Go on.", stream=True) as stream:
        next(event for event in stream if event.type.endswith(".delta"))
    wait_for(lambda: cluster.metric("requests_total", outcome="cancelled") > before)


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
REFUSED = {
    "input is missing": {"input": []},
    "use 'input'": {"messages": [QUESTION]},
    "must be an object": {"input": ["hi"]},
    "input_image": {"input": [IMAGE]},
    "'compaction' are not supported": {"input": [{"type": "compaction"}]},
    "needs 'role'": {"input": [{"content": "hi"}]},
    "set previous_response_id": {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
    "'msg_a_0' is not stored": {"input": [{"id": "msg_a_0"}]},
    "limit is 32,768": {"input": [{}] * 32769},
    "limit is 512": {"tools": [{"type": "namespace", "name": name, "tools": [PATCH] * 300} for name in "ab"]},
    "limit is 131,072": {"tools": [PATCH | {"notes": [0] * 140_000}]},
    "funtion": {"tools": [{"type": "funtion", "name": "a"}]},
    "custom tool's format": {"tools": [PATCH | {"format": "lark"}]},
    "only function and custom": {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
    "not among the tools": {"tools": [WEATHER], "tool_choice": PATCH},
    "text.format must": {"text": {"format": {"type": "json_schema"}}},
    "uniqueItems": {"text": {"format": {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}}},
    "'background' is not supported": {"background": True},
    "'conversation' is not supported": {"conversation": "conv_1"},
    "log-probabilities": {"include": ["message.output_text.logprobs"]},
    "n must be 1": {"n": 2},
    "maximum context length": {"max_output_tokens": 1 << 21, "stream": True},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(client, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.post("/responses", body={"input": "hi"} | REFUSED[cause], cast_to=object)
    assert cause in refusal.value.body["message"]
