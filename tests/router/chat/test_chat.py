"""Thoughts and tool calls. The engine holds each scripted answer to its grammar, so these test both ends."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moesaic.protos.contracts.settings import ChatSettings
from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.format import AnswerStyle, Opening
from moesaic.router.chat.markers import COMMON_MARKERS
from moesaic.router.chat_formats import detect_format
from moesaic.router.chat_formats.harmony import HarmonyFormat
from moesaic.router.client import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS, InvalidRequestError, MoesaicError
from moesaic.router.messages.join_replies import join_replies
from tests.support.chats import ARGUMENTS, CALLS, FIND, HELLO, PING, TOOLS, parts
from tests.support.scripted import MODEL
from tests.support.tokenizers import EOS, chat_tokenizer, write_chat_tokenizer


@pytest.fixture
def chat(folder, scripted):
    """A function that starts a cluster, and returns one that has it give an answer."""

    def start(style, marker_tokens=True, **cluster_options):
        write_chat_tokenizer(folder, style, marker_tokens, thinks=True)
        cluster, tokenizer = scripted(**cluster_options), chat_tokenizer(style, marker_tokens)

        def answer(text, messages=HELLO, **options):
            cluster.script.tokens = [*tokenizer.encode(text).ids, EOS]
            return cluster.client.generate(messages, **options)

        answer.cluster = cluster
        answer.prompt = lambda: tokenizer.decode(cluster.script.prompts[-1], skip_special_tokens=False)
        return answer

    return start


@pytest.mark.parametrize("marker_tokens", [True, False], ids=["markers are tokens", "markers are text"])
@pytest.mark.parametrize("style", CALLS)
def test_an_answer_splits_into_thoughts_text_and_calls(chat, style, marker_tokens):
    answer, both = chat(style, marker_tokens), [("find", ARGUMENTS), ("ping", "{}")]
    reply = answer(f"<think>\nhm\n\nyes\n</think>\n\nOne <moment>.\n{CALLS[style]}", tools=TOOLS)
    assert (parts(reply), reply.finish_reason) == (("hm\n\nyes", "One <moment>.", both), FINISH_REASON_TOOL_CALLS)
    assert len({call.id for call in reply.tool_calls}) == 2
    assert parts(answer(CALLS[style], tools=TOOLS, tool_choice="required")) == ("", "", both)
    assert parts(answer(CALLS[style] + "\n" * (style == "hermes"), tools=TOOLS)) == ("", "", both)
    assert parts(answer("a <tool b \n", tools=TOOLS)) == ("", "a <tool b \n", [])
    assert parts(answer("hm</think>\n{}", json_schema={"type": "object"}, template_options={"force": True})) == (
        "hm",
        "{}",
        [],
    )
    assert parts(answer("\n<think>hm</think>\n{}", json_schema={"type": "object"})) == ("hm", "{}", [])  # as GLM does
    assert parts(answer("\nHi", tools=TOOLS)) == ("", "\nHi", [])
    assert answer(CALLS[style], tools=TOOLS, max_tokens=45).finish_reason == FINISH_REASON_LENGTH


def test_neither_a_stop_string_nor_a_marker_cuts_json_or_a_call(chat):
    answer, text = chat("granite"), '{"a": "<tool_call>"}'
    assert parts(answer(text, json_schema={"type": "object"}, tools=TOOLS, stop=":")) == ("", text, [])
    assert len(answer(CALLS["granite"], tools=TOOLS, stop=":").tool_calls) == 2
    assert answer("so: " + CALLS["granite"], tools=TOOLS, stop=":").text == "so"


@pytest.mark.parametrize("marker_tokens", [True, False], ids=["markers are tokens", "markers are text"])
def test_a_stop_string_counts_in_the_answer_and_a_marker_wherever_it_stands(chat, marker_tokens):
    answer, text = chat("hermes", marker_tokens), "\n<think>\none\n\n</think>\n\nIt is one.\n\nSo"
    assert parts(answer(text, stop="one")) == ("one", "It is ", [])
    assert parts(answer(text, stop="\n\n")) == ("one", "It is one.", [])
    assert parts(answer(text, stop="one", min_tokens=2)) == ("one", "It is ", [])
    reply = answer(text, stop="</think>")
    assert (reply.reasoning.strip(), reply.text) == ("one", "")
    reply = answer("Hi\n" + CALLS["hermes"], tools=TOOLS, stop="\n")
    assert (*parts(reply), reply.usage.completion_tokens) == ("", "Hi", [], 3)
    reply = answer(CALLS["hermes"], tools=TOOLS, stop="</tool_call>")
    assert (*parts(reply), reply.finish_reason) == ("", "", [("find", ARGUMENTS)], FINISH_REASON_TOOL_CALLS)


def test_a_stop_string_may_spell_a_special_token(chat):
    answer = chat("granite")
    for prompt in (HELLO, "a plain prompt"):
        assert answer("a<s>b<s>cd", prompt, stop="<s>c").text == "ab"
        assert answer("a<s>b", prompt, stop=["s", "<"]).text == "ab"
    assert parts(answer("a" + CALLS["granite"], tools=TOOLS, stop="<|tool_call|>")) == ("", "a", [])


def test_a_setting_has_stop_strings_count_in_thoughts_and_match_no_special_token(chat):
    answer = chat("hermes", deployment={"chat": ChatSettings(stop_strings="plain_text")})
    assert parts(answer("<think>a one</think>one", stop="one")) == ("a ", "", [])
    assert parts(answer("<think>a</think>b<s>c", stop=["</think>", "<s>"])) == ("a", "bc", [])


def test_granite_may_leave_its_marker_out(chat):
    answer, calls = chat("granite"), [("find", ARGUMENTS), ("ping", "{}")]
    reply = answer(f"[{FIND}, {PING}]", tools=TOOLS, stop=":")
    assert (*parts(reply), reply.finish_reason) == ("", "", calls, FINISH_REASON_TOOL_CALLS)
    assert parts(answer('\n[ {\n"name":"ping","arguments":{}}\n]', tools=TOOLS)) == ("", "", calls[1:])
    assert parts(answer(PING, tools=TOOLS)) == ("", "", calls[1:])
    assert parts(answer(f"{FIND}, {PING}", tools=TOOLS)) == ("", "", calls)
    with pytest.raises(MoesaicError, match="could not be enforced"):
        answer(PING + "}", tools=TOOLS)
    for text in (
        '{"name": "Ann"}',
        '[{"name": "Ann", "arguments": 1}]',
        '[{"name": "find", "age": 3}]',
        '[{"name"',
        f"Say [{PING}]",
    ):
        assert parts(answer(text, tools=TOOLS)) == ("", text, [])
    with pytest.raises(MoesaicError, match="could not be enforced"):
        answer('[{"name": "find", "arguments": {"q": 5}}]', tools=TOOLS)


def test_granite_may_spell_its_marker_as_text(chat):
    assert parts(chat("granite")(f"<tool_call>[{PING}]", tools=TOOLS)) == ("", "", [("ping", "{}")])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CALLS["hermes"].replace("ping", "pong"), {}),
        (CALLS["hermes"].replace(ARGUMENTS, '{"q": 5}'), {}),
        (CALLS["hermes"], {"parallel_tool_calls": False}),
        (CALLS["hermes"], {"tool_choice": {"type": "function", "function": {"name": "ping"}}}),
        ("No.", {"tool_choice": "required"}),
    ],
)
def test_the_grammar_leaves_no_room_for_a_wrong_call(chat, text, options):
    with pytest.raises(MoesaicError, match="could not be enforced"):
        chat("hermes")(text, tools=TOOLS, **options)


def test_thoughts_are_split_only_where_they_can_be(chat):
    answer = chat("hermes")
    assert parts(answer("<think>a", max_tokens=2)) == ("a", "", [])
    assert parts(answer("say <think>a</think>")) == ("", "say <think>a</think>", [])
    assert answer("<think>a</think>b", template_options={"enable_thinking": False}).reasoning == ""
    assert answer("<think>a</think>b", messages="a plain prompt").text == "<think>a</think>b"
    message = answer.cluster.openai().chat.completions.create(model=MODEL, messages=HELLO).choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("a", "a", "b")


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(chat):
    answer, function = chat("hermes"), {"name": "ping", "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    assert answer(f"<tool_call>\n{PING}\n</tool_call>", tools=[{"function": function}]).tool_calls
    with pytest.raises(InvalidRequestError, match=r"tool 'ping' cannot be enforced.*uniqueItems"):
        answer("", tools=[{"function": function | {"strict": True}}])


@pytest.mark.parametrize(("style", "written"), [("hermes", "ping{}"), ("granite", f"<|tool_call|>[{PING}]")])
def test_earlier_calls_reach_the_prompt_and_none_hides_the_tools(chat, style, written):
    answer, call = chat(style), {"id": "1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
    history = [{"role": "developer", "content": "x"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    answer("ok", history, tools=TOOLS, tool_choice="none")
    assert answer.prompt() == f"<s>[system]x</s>[assistant]{written}</s>[assistant]"


MARKED_WORDS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "<|tool_call|>",
    FIND,
    f"[{FIND}",
    PING.replace(" ", "\n"),
    ARGUMENTS,
]
HARMONY_WORDS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "analysis", "final", " to=functions.find", FIND]


MARKER_IDS = {marker: token for token, marker in enumerate([*COMMON_MARKERS, *HarmonyFormat.marker_texts])}


@settings(max_examples=150)
@given(st.sampled_from(["<think><tool_call>", "<think><|tool_call|>", "<|channel|>"]), st.booleans(), st.data())
def test_the_split_does_not_depend_on_the_pieces(template, flag, data):
    def parse(pieces):
        parser = chat_format.new_parser(style)
        replies = [GenerateReply() for _ in pieces]
        for index, (piece, reply) in enumerate(zip(pieces, replies, strict=True)):
            parser.push(piece, reply, last=index == len(pieces) - 1)
        return parts(join_replies(replies))

    has_channels = template == "<|channel|>"
    chat_format = detect_format(template, MARKER_IDS if has_channels or data.draw(st.booleans()) else {})
    tool_names = () if has_channels and not flag else ("find", "ping")
    style = AnswerStyle(data.draw(st.sampled_from(Opening)), tool_names, text_is_json=flag)
    words = [*(HARMONY_WORDS if has_channels else MARKED_WORDS), *"<[], \na"]
    text = "".join(map(chat_format.markers.in_text, data.draw(st.lists(st.sampled_from(words)))))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    assert parse([text[start:end] for start, end in itertools.pairwise(cuts)]) == parse([*text, ""]) == parse([text])
