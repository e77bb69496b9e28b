"""Calls that a template renders come back through the grammar and the parser, in every format."""

import json
import random

import jsonschema
import numpy as np
import pytest

from bench.harness.round_trip import (
    TOOLS,
    ambiguous_texts,
    check_model,
    message_with,
    random_pieces,
    read_calls,
    round_trip_problem,
)
from bench.harness.template_model import QUESTION
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateReply
from tests.router.chat_formats.small_templates import TEMPLATES
from tests.support.schemas import random_parameters

NOT_JSON = ["QwenXml", "Glm", "DsmlV4", "MiniMax", "Gemma"]
SEEDS = 12
TEXT = {"type": "string"}


def tools_with(properties, strict=False, **rest):
    return [{"function": {"name": "f", "strict": strict, "parameters": {"properties": properties} | rest}}]


def through(model, tools, arguments):
    """The arguments as the parser reads them, or None if the grammar refuses them."""
    tokens = model.answer_tokens(message_with([("f", arguments)]), tools=tools)
    prompt = model.prepare([QUESTION], tools=tools)
    if len(tokens) not in model.places_to_end(prompt, tokens):
        return None
    return read_calls(model.parse(prompt, model.pieces(prompt, tokens)))[0][1]


@pytest.mark.parametrize(
    ("name", "marker_tokens"), [*((name, True) for name in TEMPLATES), ("Glm", False), ("DsmlV4", False)]
)
def test_every_case_comes_back_unless_the_format_is_ambiguous(model_of, name, marker_tokens):
    model = model_of(name, marker_tokens)
    assert type(model.format).__name__ == f"{name}Format"
    failed = [outcome for outcome in check_model(model, cuts=2) if outcome.problem]
    has_text_ends = name in ("QwenXml", "MiniMax") or not marker_tokens
    expected = [("a whole call inside a string", True)] if has_text_ends else []
    assert [(outcome.case, outcome.is_ambiguous) for outcome in failed] == expected, failed


@pytest.mark.parametrize("name", [*NOT_JSON, "Kimi"])
def test_strings_made_of_scraps_of_markup_come_back_however_they_are_cut(model_of, name):
    model = model_of(name)
    chooser = random.Random(name)
    call = model.tokenizer.decode(model.answer_tokens(message_with([("write_file", {"path": "a", "code": ""})])))
    for _ in range(12):
        scraps = [*random_pieces(call, chooser), *call.splitlines(keepends=True), *'\n\n "\\é']
        text = "".join(chooser.choices(scraps, k=chooser.randrange(6)))
        if not any(end in f"\n{text}\n" for end in ambiguous_texts(model.format)):
            assert not round_trip_problem(model, [("write_file", {"path": "a", "code": text})], 4, chooser), text


def random_answer(model, prompt, chooser):
    """What a model writes that picks any allowed token, but leans to those that end things. None if it goes on."""
    matcher = model.matcher(prompt)
    syntax = model.format.syntax
    tags = syntax.arguments
    closers = [getattr(tags, "quote", ""), '"', "]", "}", syntax.call_end]
    if hasattr(tags, "padding"):
        closers += [tags.padding + end for end in tags.value_ends(syntax.call_end)]
    closers = [model.tokenizer.encode(closer).ids for closer in closers if closer]
    tokens = []
    while len(tokens) < 1200:
        if matcher.is_accepting():
            return tokens
        step = chooser.choice(closers)
        if chooser.random() < 0.3 or matcher.validate_tokens(step) < len(step):
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            step = [int(chooser.choice(np.flatnonzero(mask)))]
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    return None


@pytest.mark.parametrize("name", NOT_JSON)
def test_whatever_the_grammar_allows_parses_to_valid_arguments(model_of, name):
    model = model_of(name)
    finished = 0
    for seed in range(SEEDS):
        chooser = random.Random(seed)
        schema, _ = random_parameters(chooser)
        for keyword in ("minProperties", "maxProperties", "patternProperties"):  # which tags do not enforce
            schema.pop(keyword, None)
        if name == "Gemma" and '""' in json.dumps(schema):  # it cannot write an empty key
            continue
        tools = [{"function": {"name": "f", "parameters": schema}}]
        prompt = model.prepare([QUESTION], tools=tools, tool_choice="required", parallel_tool_calls=False)
        if tokens := random_answer(model, prompt, chooser):
            [(_, arguments)] = read_calls(model.parse(prompt, model.pieces(prompt, tokens)))
            jsonschema.validate(arguments, schema)
            finished += 1
    assert finished >= SEEDS // 4


@pytest.mark.parametrize("name", NOT_JSON)
def test_the_schema_holds_for_each_argument(model_of, name):
    properties = {
        "day": {"type": "string", "format": "date"},
        "word": {"anyOf": [{"type": "string", "minLength": 8, "maxLength": 5000}, {"type": "null"}]},
        "count": {"type": "integer", "maximum": 9},
        "kind": {"enum": ["no", "", None, 3]},
    }
    tools = tools_with(properties, strict=True, required=["day"], additionalProperties=False)
    day = {"day": "2026-01-31"}
    for more in [{}, {"word": None}, {"word": "long enough"}, {"count": -4}, *({"kind": v} for v in ("", None, 3))]:
        assert through(model_of(name), tools, more | day) == more | day
    for more in [{"day": "today"}, {"word": "short"}, {"count": 10}, {"kind": "n"}, {"other": 1}]:
        assert through(model_of(name), tools, day | more) is None, more
    assert through(model_of(name), tools, {"count": 1}) is None


def test_only_a_format_that_marks_strings_tells_them_from_what_they_spell(model_of):
    tools = tools_with({"a": {"type": ["string", "null"]}, "b": {"type": ["string", "integer"]}, "c": TEXT})
    arguments = {"a": "null", "b": "12", "c": "12"}
    assert through(model_of("Glm"), tools, arguments) == {"a": None, "b": 12, "c": "12"}
    assert through(model_of("DsmlV4"), tools, arguments) == arguments


def test_a_reference_that_may_mean_something_else_cannot_be_strict(model_of):
    inner = {"$id": "inner", "$defs": {"kind": {"type": "integer"}}, "$ref": "#/$defs/kind"}
    tools = tools_with({"a": inner}, strict=True, **{"$defs": {"kind": {"type": "string"}}})
    with pytest.raises(InvalidRequestError, match="set strict to false"):
        model_of("Glm").prepare([QUESTION], tools=tools)


def test_a_choice_of_objects_gives_the_types_but_cannot_be_strict(model_of):
    choice = {"anyOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": {"type": "integer"}}}]}
    assert through(model_of("Glm"), tools_with({}, **choice), {"a": "1", "b": 1}) == {"a": "1", "b": 1}
    with pytest.raises(InvalidRequestError, match="set strict to false"):
        model_of("Glm").prepare([QUESTION], tools=tools_with({}, strict=True, **choice))


def test_a_schema_with_many_parameters_or_exponentially_many_choices_is_served(model_of):
    many = {f"key{index}": TEXT for index in range(100)}
    arguments = dict.fromkeys(many, "1")
    assert through(model_of("QwenXml"), tools_with(many, required=list(many)), arguments) == arguments
    choices = [{"anyOf": [{"title": "a"}, {"title": "b"}]} for _ in range(30)]
    assert through(model_of("QwenXml"), tools_with({"a": {"allOf": choices}}, allOf=choices), {"a": 1}) == {"a": 1}


def test_qwen_may_write_an_empty_string_as_no_line_but_may_not_end_before_a_required_argument(model_of):
    model = model_of("QwenXml")
    prompt = model.prepare([QUESTION], tools=TOOLS)
    start = "<tool_call>\n<function=write_file>\n<parameter="
    tokens = model.tokenizer.encode(f"{start}path>\n</parameter>\n</function>\n</tool_call>").ids
    assert len(tokens) in model.places_to_end(prompt, tokens)
    assert read_calls(model.parse(prompt, model.pieces(prompt, tokens))) == [("write_file", {"path": ""})]
    tokens = model.tokenizer.encode(f"{start}code>\nx\n</parameter>\n</").ids
    assert model.matcher(prompt).validate_tokens(tokens) == len(tokens) - 1


@pytest.mark.parametrize("name", [*NOT_JSON, "Kimi"])
def test_a_long_string_streams_while_it_is_written(model_of, name):
    model = model_of(name)
    prompt = model.prepare([QUESTION], tools=TOOLS)
    pieces = model.pieces(prompt, model.answer_tokens(message_with([("write_file", {"path": " a" * 200})])))
    parser = model.builder.new_parser(prompt)
    assert not parser.is_in_call
    deltas = []
    for piece in pieces:
        parser.push(piece, reply := GenerateReply(), last=False)
        deltas += [call.arguments for call in reply.tool_calls]
    assert not parser.is_in_call
    assert max(map(len, deltas)) < 16
    assert json.loads("".join(deltas)) == {"path": " a" * 200}


def test_a_long_run_of_white_space_is_kept_in_text_and_dropped_before_a_marker(model_of):
    model = model_of("Hermes")
    prompt = model.prepare([QUESTION], tools=TOOLS)
    space = " \n" * 400
    reply = model.parse(
        prompt, model.pieces(prompt, model.tokenizer.encode(f"<think>a{space}</think>b{space}c{space}").ids)
    )
    assert (reply.reasoning, reply.text) == ("a", f"b{space}c{space}")
