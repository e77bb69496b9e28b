"""What the grammar lets a model write. Each token is checked against the mask, as a worker would apply it."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from moesaic.protos.errors import InvalidRequestError
from moesaic.router.chat.answer_grammar import build_grammar
from moesaic.router.chat.format import Opening
from moesaic.router.chat_formats import detect_format
from moesaic.router.messages.build_request import build_request
from tests.support.schemas import random_parameters, random_spelling
from tests.support.tokenizers import EOS, chat_tokenizer

TOKENIZER = chat_tokenizer("granite")
VOCABULARY = LLTokenizer(TOKENIZER.to_str(), eos_token=EOS)
CHAT = detect_format("<|tool_call|>", TOKENIZER.get_vocab())
BEFORE, AFTER = '<|tool_call|>[{"name": "f", "arguments": ', "}]"
LINE = {"type": "integer", "minimum": 1}
READ_LINES = {"properties": {"first": LINE, "last": LINE, "path": {"type": "string"}}, "required": ["path"]}
SEEDS = st.integers(0, 1 << 32)


def grammar_for(**options):
    return build_grammar(build_request([{"role": "user", "content": "hi"}], options), CHAT, Opening.TEXT, VOCABULARY)


def tool_grammar(parameters, strict=False):
    function = {"name": "f", "parameters": parameters, "strict": strict}
    return grammar_for(tools=[{"function": function}], parallel_tool_calls=False)


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))


def accepts(grammar, text):
    matcher = LLMatcher(VOCABULARY, grammar, log_level=0)
    tokens = [*TOKENIZER.encode(text).ids, EOS]
    return all(token in allowed(matcher) and matcher.consume_token(token) for token in tokens)


def takes(parameters, arguments, strict=False):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return accepts(tool_grammar(parameters, strict), BEFORE + text + AFTER)


def random_answer(grammar, start, chooser):
    """What a model writes that picks any allowed token, but leans to those that end things. None if it goes on."""
    matcher, tokens = LLMatcher(VOCABULARY, grammar, log_level=0), TOKENIZER.encode(start).ids
    assert matcher.consume_tokens(tokens)
    endings = TOKENIZER.encode('"]},é').ids
    for _ in range(600):
        choices = allowed(matcher).tolist()
        leaning = [token for token in endings if token in choices and chooser.random() < 0.4]
        tokens.append(chooser.choice(leaning or choices))
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
        if tokens[-1] == EOS:
            return json.loads(TOKENIZER.decode(tokens))
    return None


@settings(max_examples=80)
@given(SEEDS)
def test_any_valid_text_is_accepted_token_by_token(seed):
    chooser = random.Random(seed)
    schema, value = random_parameters(chooser)
    text = random_spelling(chooser, value)
    jsonschema.validate(json.loads(text), schema)
    assert takes(schema, text), (schema, text)


@settings(max_examples=40)
@given(SEEDS)
def test_whatever_a_strict_tool_or_a_response_may_hold_is_valid(seed):
    chooser = random.Random(seed)
    schema, _ = random_parameters(chooser)
    assume("(?=" not in str(schema) and "mine" not in str(schema) and "minProperties" not in str(schema))
    calls = random_answer(tool_grammar(schema, strict=True), BEFORE, chooser)
    response = random_answer(grammar_for(json_schema=schema), "", chooser)
    assume(calls and response is not None)
    for value in (calls[0]["arguments"], response):
        assert jsonschema.Draft202012Validator(schema).is_valid(value), (schema, value)


@pytest.mark.parametrize("strict", [False, True])
def test_the_number_of_keys_is_bounded(strict):
    schema = {"properties": {"a": LINE, "b": LINE}, "additionalProperties": False}
    schema |= {"minProperties": 1, "maxProperties": 1}
    fits = [takes(schema, dict.fromkeys(keys, 1), strict) for keys in ("", "a", "b", "ba")]
    assert fits == [False, True, True, False]


@pytest.mark.parametrize("strict", [False, True])
def test_keys_come_in_any_order_but_once_each_and_with_none_missing(strict):
    assert takes(READ_LINES, {"path": "notes.txt", "first": 4, "last": 9}, strict)
    assert not takes(READ_LINES, {"first": 4, "last": 9}, strict)
    assert not takes(READ_LINES, {"path": "a", "first": 0}, strict)
    assert not takes(READ_LINES, '{"path": "a", "first": 1, "first": 2}', strict)
    assert not takes(READ_LINES, r'{"path": "a", "f\u0069rst": "x"}', strict)


@pytest.mark.parametrize("spacing", [{"separators": (",", ":")}, {"indent": 4}])
def test_a_call_may_be_compact_or_indented(spacing):
    calls = json.dumps([{"name": "f", "arguments": {"first": 4, "path": "a"}}], **spacing)
    assert accepts(tool_grammar(READ_LINES), f"<|tool_call|> {calls}")


def test_white_space_comes_to_an_end():
    assert takes(READ_LINES, '{"path":' + " " * 64 + '"a"}')
    assert not takes(READ_LINES, '{"path":' + " " * 65 + '"a"}')
    matcher, space = LLMatcher(VOCABULARY, tool_grammar(READ_LINES)), TOKENIZER.encode(" ").ids
    for token in TOKENIZER.encode(BEFORE + '{"path": "a", "x": [[], {}, 1]}' + AFTER).ids[:-1]:
        assert matcher.consume_token(token)
        written = TOKENIZER.encode("猫").ids
        is_in_string = matcher.validate_tokens(written) == len(written)
        assert is_in_string or matcher.validate_tokens(space * 200) <= 128


@pytest.mark.parametrize("word", [{"type": "string"}, {"enum": ["café"]}, {"type": "string", "pattern": "^c.*$"}])
def test_an_escaped_letter_is_accepted_under_a_schema_and_in_a_call(word):
    schema, text = {"type": "object", "properties": {"word": word}}, r'{"word": "caf\u00e9"}'
    assert takes(schema, text)
    assert takes(schema, text, strict=True)
    assert accepts(grammar_for(json_schema=schema), text)


def test_a_response_keeps_the_order_of_its_schema_on_one_line():
    grammar = grammar_for(json_schema=READ_LINES | {"type": "object"})
    assert accepts(grammar, '{"first":4,"path":"a"}')
    assert accepts(grammar, '{"first": 4, "path": "a", "other": [1, {}]}')
    assert not accepts(grammar, '{"path": "a", "first": 4}')
    assert not accepts(grammar, '{\n"path": "a"}')
    assert not accepts(grammar, '{"first": 4}')


def test_a_response_cannot_escape_the_plain_letters_of_a_key_or_an_enum():
    grammar = grammar_for(json_schema={"type": "object", "properties": {"way": {"enum": ['s"é\\']}}})
    assert accepts(grammar, r'{"way": "s\"\u00E9\\"}')
    assert not accepts(grammar, r'{"way": "\u0073\"é\\"}')
    assert not accepts(grammar, r'{"w\u0061y": "s\"é\\"}')


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": r"^(?=.*\d)\w+$"},
        {"type": "string", "pattern": "("},
        {"type": "string", "pattern": "(?a)(?u)a"},
        {"type": "string", "pattern": "a?" * 2000},
        {"type": "string", "format": "mine", "not": {"const": "x"}},
        {"type": "str", "required": True, "minLength": "1"},
        {"$ref": "https://example.com/elsewhere.json"},
    ],
    ids=[
        "lookahead",
        "malformed pattern",
        "clashing flags",
        "costly pattern",
        "unknown keywords",
        "malformed keywords",
        "reference",
    ],
)
def test_only_what_cannot_be_enforced_is_ignored(odd):
    code = {"type": "string", "pattern": "^[A-Z]+$"}
    schema = {"properties": {"odd": odd, "unit": {"enum": ["C", "F"]}, "days": LINE, "code": code}}
    assert takes(schema, {"odd": "a1", "unit": "C", "days": 1, "code": "AB"})
    for wrong in ({"unit": "K"}, {"days": 0}, {"code": "ab"}):
        assert not takes(schema, wrong)


def test_a_pattern_with_unicode_classes_is_enforced_and_a_lookahead_refuses_a_strict_tool():
    schema = {"properties": {"a": {"type": "string", "pattern": r"^\p{Lu}+$"}}}
    assert takes(schema, '{"a": "ÉA"}')
    assert not takes(schema, '{"a": "éa"}')
    with pytest.raises(InvalidRequestError, match="tool 'f' cannot be enforced"):
        tool_grammar({"properties": {"a": {"type": "string", "pattern": "(?=a)"}}}, strict=True)


def test_a_response_escapes_no_ascii_letter_of_a_pattern_and_has_no_second_spelling_of_a_key():
    grammar = grammar_for(json_schema={"type": "object", "properties": {"a": {"type": "string", "pattern": "^A.$"}}})
    texts = [r'{"a": "A\u003c"}', r'{"a": "\u0041b"}', r'{"\u0061": 5}']
    assert [accepts(grammar, text) for text in texts] == [True, False, False]


@pytest.mark.parametrize("strict", [False, True])
def test_a_posix_class_is_enforced(strict):
    schema = {"properties": {"a": {"type": "string", "pattern": "^[[:alpha:]]+$"}}}
    assert [takes(schema, {"a": text}, strict) for text in ("abc", "[]")] == [True, False]


@pytest.mark.parametrize("reference", ["#/$defs/code", "#code", "https://example.com/tool#/$defs/code"])
def test_many_properties_may_refer_to_one_long_enum(reference):
    code = {"$anchor": "code", "enum": [f"c{number}" for number in range(250)]}
    properties = {f"k{number}": {"$ref": reference} for number in range(40)}
    schema = {"$id": "https://example.com/tool", "$defs": {"code": code}, "properties": properties}
    assert [takes(schema, {"k39": text}) for text in ("c249", "c250")] == [True, False]


def test_bounds_beside_an_enum_hold():
    schema = {"properties": {"a": {"enum": ["ab", "c", 1, 9], "maxLength": 1, "minimum": 2}}}
    assert [takes(schema, {"a": value}) for value in ("ab", "c", 1, 9)] == [False, True, False, True]


def test_a_bounded_number_may_have_an_exponent():
    schema = {"properties": {"a": {"type": "number", "minimum": -90, "maximum": 5000}}}
    assert all(takes(schema, f'{{"a": {text}}}') for text in ("1e-05", "2e3", "4.99E+3", "5e3", "-9.0e1", "-0.0"))
    assert not any(takes(schema, f'{{"a": {text}}}') for text in ("5.1e3", "6e3", "1e4", "-9.1e1"))


def test_a_schema_may_refer_to_itself():
    schema = {"properties": {"n": LINE, "children": {"type": "array", "items": {"$ref": "#"}}}, "required": ["n"]}
    assert takes(schema, {"children": [{"children": [{"n": 3}], "n": 2}], "n": 1})
    assert not takes(schema, {"children": [{"children": [{"n": 0}], "n": 2}], "n": 1})


def test_the_grammar_grows_in_step_with_the_keys():
    def keyed(count):
        return {"properties": {f"key{number:03}": LINE for number in range(count)}, "required": ["key000"]}

    assert len(tool_grammar(keyed(60))) < 2 * len(tool_grammar(keyed(30)))
    assert len(tool_grammar(keyed(400))) < 2 * len(tool_grammar(keyed(200)))
    assert takes(keyed(200), {f"key{number:03}": 1 for number in reversed(range(200))})
    assert not takes(keyed(200), {"key000": 1, "key199": 0})


def test_a_very_long_enum_is_enforced():
    grammar = tool_grammar({"properties": {"a": {"enum": [f'é"{number}' for number in range(3000)]}}})
    texts = [r'"é\"2999"', r'"\u00e9\"7"', r'"é\"3000"']
    assert [accepts(grammar, f'{BEFORE}{{"a": {text}}}{AFTER}') for text in texts] == [True, True, False]


def test_choices_that_multiply_do_not_multiply_the_grammar():
    schema = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]}
    assert len(tool_grammar(schema)) < 100 * len(json.dumps(schema))
    assert takes(schema, {f"{'ab'[n % 2]}{n}": n for n in range(30)})
    assert not takes(schema, "[]")
