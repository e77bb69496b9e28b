"""What Kimi K2.5's format does for its template, and Llama's calls, which need no marker."""

import pytest

from bench.harness.round_trip import TOOLS, check_model, message_with, read_calls
from bench.harness.template_model import QUESTION
from tests.router.chat_formats.small_templates import TEMPLATES

KIMI = "{{ tools_ts_str or tools | tojson }}|" + TEMPLATES["Kimi"]
LLAMA = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}"
    "{{ '<|start_header_id|>ipython' if m.role == 'tool' else m.role }}:"
    "{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}"
    '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
PING = '{"name": "ping", "parameters": {}}'


def shown(model, properties, **rest):
    tool = {"name": "f", "description": "Does\n\nit.", "parameters": {"properties": properties} | rest}
    return model.text([QUESTION], tools=[{"function": tool}]).rpartition("|f;")[0]


def test_kimi_k25_sees_its_tools_as_typescript(model_of):
    properties = {
        "unit": {"enum": ["c", 1], "default": "c"},
        "days": {"type": "integer", "minimum": 1, "description": "How many."},
        "where": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
        "note": {"anyOf": [{"type": "string"}, {"type": ["boolean", "null"]}]},
    }
    place = {"type": "object", "properties": {"city": {"type": "string"}}, "additionalProperties": False}
    assert shown(model_of(KIMI), properties, required=["where"], **{"$defs": {"Place": place}}) == (
        "# Tools\n\n## functions\nnamespace functions {\n"
        "interface Place {\n  city?: string,\n  [k: string]: never\n}\n// Does\n\n// it.\ntype f = (_: {\n"
        "  where: Array<Place>,\n  // How many.\n  // minimum: 1\n  days?: number,\n"
        '  note?: string | boolean | null,\n  // Default: "c"\n  unit?: "c" | 1\n}) => any;\n}\n'
    )


@pytest.mark.parametrize("schema", [{"oneOf": [{"type": "string"}]}, {"$ref": "#/nowhere"}, {"type": 3}, 5])
def test_a_schema_that_typescript_cannot_express_is_shown_as_json_with_sorted_keys(model_of, schema):
    assert shown(model_of(KIMI), {"a": schema}).startswith('[{"function": {"description": "Does')


def test_the_typescript_cannot_spell_a_control_token(model_of):
    model = model_of(KIMI)
    name = "|tool_call_end|"
    parameters = {"properties": {"a": {"type": "array", "items": {"$ref": f"#/$defs/{name}"}}}, "$defs": {name: {}}}
    tokens = model.tokens([QUESTION], tools=[{"function": {"name": "f", "parameters": parameters}}])
    assert f"Array<{name}>" in model.tokenizer.decode(tokens)
    assert model.tokenizer.added_ids[f"<{name}>"] not in tokens


def test_llamas_calls_come_back(model_of):
    model = model_of(LLAMA)
    assert type(model.format).__name__ == "LlamaFormat"
    assert not [outcome for outcome in check_model(model, cuts=2) if outcome.problem]


@pytest.mark.parametrize(
    ("answer", "options", "is_allowed", "calls"),
    [
        (f"<|python_tag|>{PING}", {}, True, [("ping", {})]),
        ('{"name": "other", "parameters": {}}', {}, True, []),
        ('{"name": "ping", "parameters": {"a": 1}}', {}, False, [("ping", {"a": 1})]),
        (f"{PING}; {PING}", {}, False, [("ping", {})] * 2),
        ("Hello", {"tool_choice": "required"}, False, []),
        (PING, {"json_schema": {"type": "object"}}, True, []),
        (f"<|python_tag|>{PING}", {"json_schema": {"type": "object"}}, True, [("ping", {})]),
    ],
)
def test_an_answer_of_llamas_is_text_or_one_valid_call(model_of, answer, options, is_allowed, calls):
    model = model_of(LLAMA)
    prompt = model.prepare([QUESTION], tools=TOOLS, **options)
    tokens = model.tokenizer.encode(answer).ids
    reply = model.parse(prompt, model.pieces(prompt, tokens))
    assert (len(tokens) in model.places_to_end(prompt, tokens)) == is_allowed
    assert (reply.text, read_calls(reply)) == ("" if calls else answer, calls)


def test_llama_sees_the_text_and_all_calls_of_an_earlier_answer(model_of):
    answer = message_with([("ping", {})] * 2) | {"content": "Wait."}
    text = model_of(LLAMA).text([QUESTION, answer])
    assert text.split("<|eot_id|>")[1:4] == ["assistant:Wait.", f"assistant:{PING}", f"assistant:{PING}"]
