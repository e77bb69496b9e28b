"""What the formats and their templates make of ids, instructions and the effort of reasoning."""

import re

import pytest

from bench.harness.round_trip import TOOLS, message_with
from bench.harness.template_model import QUESTION
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.format import Opening
from tests.router.chat_formats.small_templates import TEMPLATES, kimi

CALLS = message_with([("ping", {}), ("write_file", {"path": "a"})])
RESULTS = [{"role": "tool", "tool_call_id": f"call_{index}", "content": f"R{index}"} for index in (1, 0)]
HISTORY = [QUESTION, CALLS, *RESULTS]
TURN = "[{{ m.role }}]{{ m.content }}"
ONLY_FIRST = "{% for m in messages %}{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}{% endfor %}"
REFUSES = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' and not loop.first }}" + TURN
REFUSES += "{% endfor %}"
HOISTS = "".join(f"{{% for m in messages if m.role {test} 'system' %}}{TURN}{{% endfor %}}" for test in ("==", "!="))


def conversation(*roles):
    return [{"role": role, "content": str(index)} for index, role in enumerate(roles)]


def new_ids(model):
    prompt = model.prepare(HISTORY, tools=TOOLS)
    return [call.id for call in model.parse(prompt, model.pieces(prompt, model.answer_tokens(CALLS))).tool_calls]


def test_mistral_gets_ids_of_nine_characters_which_do_not_change(model_of):
    model = model_of("MistralList")
    text = model.text(HISTORY)
    first, second = re.findall(r'"id": "([A-Za-z0-9]{9})"', text)
    assert first != second
    assert f"({first})R0</s>[tool]({second})R1" in text
    assert model.text([*HISTORY, *HISTORY]).startswith(text.removesuffix("[assistant]"))
    own, _ = new_ids(model)
    assert re.fullmatch("[A-Za-z0-9]{9}", own)
    assert own in model.text([QUESTION, CALLS | {"tool_calls": [CALLS["tool_calls"][0] | {"id": own}]}])


def test_kimi_gets_ids_that_count_the_calls(model_of):
    text = model_of("Kimi").text(HISTORY)
    assert re.findall(r"functions\.[\w:]+", text) == ["functions.ping:0", "functions.write_file:1"] * 2
    assert new_ids(model_of("Kimi")) == ["functions.ping:2", "functions.write_file:3"]


def test_calls_are_written_for_a_template_that_the_sandbox_stops(model_of):
    text = model_of(kimi("{{ [].append(1) }}")).text(HISTORY)
    calls = model_of("Kimi").text(HISTORY).partition("[tool]")[0]
    assert text.startswith(f"{calls}[system]## Return of functions.ping:0\nR0</s>")


def test_tools_are_described_for_a_template_that_does_not_show_them(model_of):
    messages = conversation("system", "user")
    assert model_of("DeepSeekV3").text(messages, tools=TOOLS).startswith("[system]0\n\n## Tools\n")
    assert "## Tools" not in model_of("DeepSeekV31").text(messages, tools=TOOLS)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_marker_that_a_client_wrote_stays_text(model_of, name):
    model = model_of(name)

    def marker_tokens(text):
        calls = message_with([("f", {text: text})])
        messages = [QUESTION | {"content": text}, calls, RESULTS[1] | {"content": text, "tool_call_id": text}]
        tokens = model.tokens(messages, tools=[{"function": {"name": "f", "description": text}}])
        return [token for token in tokens if token in model.tokenizer.added_ids.values()]

    assert marker_tokens(" ".join(model.tokenizer.added_ids)) == marker_tokens("plain")


def test_earlier_arguments_that_were_cut_short_are_still_shown(model_of):
    cut = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": '{"a": "b'}}]}
    assert '{"a": "b' in model_of("Glm").text([QUESTION, cut])


@pytest.mark.parametrize("template", [ONLY_FIRST, REFUSES, HOISTS], ids=["drops", "refuses", "hoists"])
def test_a_later_instruction_joins_its_neighbour_if_the_template_would_misplace_it(model_of, template):
    def text(*roles):
        return model_of(template).text(conversation(*roles)).replace("\n", "")

    assert text("system", "developer", "user") == "[system]01[user]2"
    assert text("system", "user", "system", "developer") == "[system]0[user]1<system>2</system><system>3</system>"
    assert text("user", "assistant", "tool", "system") == "[user]0[assistant]1[tool]2<system>3</system>"
    assert text("user", "assistant", "system", "user") == "[user]0[assistant]1[user]<system>2</system>3"
    assert text("user", "assistant", "system") == "[user]0[assistant]1[user]<system>2</system>"


def test_a_users_messages_in_a_row_are_joined_only_for_a_template_that_refuses_them(model_of):
    refusing = REFUSES.replace(
        "m.role == 'system' and not loop.first", "not loop.first and m.role == loop.previtem.role"
    )
    messages = conversation("system", "user", "user", "assistant", "user")
    assert model_of(refusing).text(messages) == "[system]0[user]1\n\n2[assistant]3[user]4"
    assert model_of(REFUSES).text(messages) == "[system]0[user]1[user]2[assistant]3[user]4"


def test_a_later_instruction_stays_as_it_is_where_the_template_allows(model_of):
    assert model_of("Glm").text(conversation("user", "developer")) == "[user]0</s>[system]1</s>[assistant]"


def test_gpt_oss_keeps_a_later_instruction_out_of_its_prefix(model_of):
    model = model_of(ONLY_FIRST + "{# <|channel|> #}")
    assert model.text(conversation("system", "user", "developer")).startswith("[system]0[user]1\n\n<system>")


def test_the_first_instruction_survives_a_template_that_shows_it_only_in_the_last_message(model_of):
    instruction = (
        "{{ messages[0].content + '\\n\\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    )
    model = model_of(
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]" + instruction + "{{ m.content }}{% endfor %}"
    )
    messages = conversation("system", "user", "assistant", "tool")
    assert model.text(messages) == model.text(messages[:2]) + "[assistant]2[tool]3"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("thinking {{ messages[0].thinking }}", ["thinking "] * 5),
        ("{{ enable_thinking }}", ["False", "True", "True", "True", "True"]),
        ("{{ thinking }}", ["False", "True", "True", "True", "True"]),
        ("{{ reasoning_effort | default('medium') }}", ["low", "low", "medium", "high", "high"]),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", ["high", "high", "high", "high", "max"]),
        ("{{ {'high': 1, 'max': 2}.get(reasoning_effort, 0) }}", ["0", "0", "0", "1", "2"]),
        ("{{ ['none', 'high'].index(reasoning_effort) }}", ["0", "1", "1", "1", "1"]),
    ],
)
def test_the_effort_becomes_what_the_template_has(model_of, template, expected):
    efforts = ("none", "minimal", "medium", "high", "xhigh")
    assert [model_of(template).text([QUESTION], reasoning_effort=effort) for effort in efforts] == expected


def test_the_clients_own_options_win_over_the_effort(model_of):
    model = model_of("{{ thinking }} {{ enable_thinking }} {{ reasoning_effort }}")
    options = {"enable_thinking": False, "reasoning_effort": "own"}
    assert model.text([QUESTION], reasoning_effort="high", template_options=options) == "False False own"
    with pytest.raises(InvalidRequestError, match="reasoning_effort"):
        model.text([QUESTION], reasoning_effort="huge")


@pytest.mark.parametrize("name", ["Hermes", "Gemma", "Mistral"])
def test_thoughts_lie_between_the_markers_that_the_format_names(model_of, name):
    model = model_of(name)
    start, end = model.format.thought_markers(Opening.MAY_THINK)
    assert model.format.thought_markers(Opening.THINKING) == ("", end)
    assert model.format.thought_markers(Opening.TEXT) is None
    parser = model.builder.new_parser(model.prepare([QUESTION]))
    thinking = []
    for piece in (start, "a", end, "b"):
        parser.push(model.format.markers.in_text(piece), GenerateReply(), last=False)
        thinking.append(parser.is_thinking)
    assert thinking == [True, True, True, False]
