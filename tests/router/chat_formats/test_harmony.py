"""gpt-oss's channels. The engine holds each scripted answer to its grammar, so these test both ends."""

import json
import re

import pytest

from moesaic.router.client import FINISH_REASON_TOOL_CALLS, MoesaicError
from tests.support.chats import ARGUMENTS, HELLO, TOOLS, parts
from tests.support.scripted import MODEL
from tests.support.tokenizers import byte_level, write_tokenizer

MARKERS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")]
TEMPLATE = (
    "{% for t in tools or [] %}{% for p in (t.function.parameters.properties or {}).values() if p.enum %}"
    "{{ 'default: ' + p.default }}{% endfor %}{% endfor %}"
    "{{ reasoning_effort }}{% for m in messages %}<|start|>{{ m.role }}"
    "<|channel|>{{ m.thinking }}<|message|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}to=functions.{{ c.function.name }}{% endfor %}"
    "<|end|>{% endfor %}<|start|>assistant"
)
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALLED = [*HELLO, {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "ping", "arguments": "{}"}}]}]


@pytest.fixture
def answer(folder, scripted):
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<s>", "</s>", *MARKERS])
    write_tokenizer(folder, tokenizer, TEMPLATE)
    cluster = scripted()

    def answer(text, messages=HELLO, **options):
        cluster.script.tokens = tokenizer.encode(text).ids
        return cluster.client.generate(messages, max_tokens=200, **options)

    answer.cluster = cluster
    answer.prompt = lambda: tokenizer.decode(cluster.script.prompts[-1], skip_special_tokens=False)
    return answer


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}])
def test_analysis_is_reasoning_and_the_final_channel_is_the_answer(answer, options):
    assert parts(answer(f"{THOUGHT}{FINAL}Hi, 猫.</s>", **options)) == ("Hm.", "Hi, 猫.", [])
    assert parts(answer(f"{FINAL}Hi</s>", **options)) == ("", "Hi", [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.find <|constrain|>json",
        "<|channel|>commentary to=functions.find",
        " to=functions.find<|channel|>commentary json",
    ],
)
def test_a_message_to_a_function_is_a_call_and_ends_the_answer(answer, header):
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    reply = answer(f"{THOUGHT}{preamble}{header}<|message|>{ARGUMENTS}<|call|>", tools=TOOLS)
    assert (*parts(reply), reply.finish_reason) == ("Hm.", "Looking.", [("find", ARGUMENTS)], FINISH_REASON_TOOL_CALLS)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("<|channel|>commentary to=functions.absent<|message|>{}<|call|>", {"tools": TOOLS}),
        (f"{FINAL}Hi</s>", {"tools": TOOLS, "tool_choice": "required"}),
        ("<|channel|>commentary to=functions.ping<|message|>{}<|call|>", {"messages": CALLED, "tool_choice": "none"}),
        (f"{FINAL}Hi</s>", {"json_schema": {"type": "array"}}),
    ],
)
def test_what_the_request_rules_out_cannot_be_written(answer, text, options):
    with pytest.raises(MoesaicError, match="could not be enforced"):
        answer(THOUGHT + text, **options)


def test_a_tool_may_have_any_valid_name_and_a_default_that_is_no_string(answer):
    name, parameters = "mcp:files/read-v1.2", {"properties": {"depth": {"enum": [1, 2], "default": 1}}}
    tools = [{"function": {"name": name, "parameters": parameters}}]
    reply = answer(f"<|channel|>commentary to=functions.{name}<|message|>{{}}<|call|>", tools=tools)
    assert parts(reply) == ("", "", [(name, "{}")])
    assert "default: 1" in answer.prompt()


def test_a_stop_string_does_not_match_a_header(answer):
    assert parts(answer(f"{THOUGHT}{FINAL}Hi, final</s>", stop=["assistant", "final"])) == ("Hm.", "Hi, ", [])


def test_a_stop_string_does_not_count_in_the_analysis(answer):
    assert parts(answer(f"{THOUGHT}{FINAL}So. Hm.</s>", stop="Hm")) == ("Hm.", "So. ", [])


def test_a_call_may_be_compact_with_its_keys_in_any_order(answer):
    parameters, arguments = {"properties": {"a": {}, "b": {}}, "additionalProperties": False}, '{"b":"x","a":"y"}'
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    reply = answer(f"<|channel|>commentary to=functions.f<|message|>{arguments}<|call|>", tools=tools)
    assert parts(reply) == ("", "", [("f", arguments)])


def test_a_schema_applies_to_the_final_channel(answer):
    assert json.loads(answer(f"{THOUGHT}{FINAL}[1]</s>", json_schema={"type": "array"}).text) == [1]


def test_the_effort_and_earlier_thoughts_reach_the_template(answer):
    answer(f"{FINAL}Hi</s>")
    call = {"id": "a", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
    earlier = {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": [call]}
    chat = answer.cluster.openai().chat.completions
    assert (
        chat.create(model=MODEL, messages=[*HELLO, earlier], reasoning_effort="low").choices[0].message.content == "Hi"
    )
    assert answer.prompt().startswith("low<|start|>user")
    assert "<|channel|>Hm.\nLooking.<|message|>to=functions.ping" in answer.prompt()


def test_every_instruction_call_and_result_reaches_the_template_in_a_form_that_it_renders(answer):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("ping", "find")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("find", "ping")]
    first = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}, *HELLO]
    answer(f"{FINAL}Hi</s>", [*first, {"role": "assistant", "content": "Both.", "tool_calls": calls}, *results])
    assert re.findall(r"start\|>(\w+).*?message\|>(.*?)<\|end", answer.prompt(), re.DOTALL) == [
        ("system", "One.\n\nTwo."),
        ("user", HELLO[0]["content"]),
        ("assistant", "Both.to=functions.ping"),
        ("tool", "PING"),
        ("assistant", "to=functions.find"),
        ("tool", "FIND"),
    ]
