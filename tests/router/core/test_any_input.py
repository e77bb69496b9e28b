"""Whatever a client sends is either refused before it starts, or served to its end by a real worker."""

import http.client
import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from bench.harness.oversized_requests import CHAT, COMPLETIONS, oversized
from moesaic.router.api.openai.bodies import ChatBody, CompletionBody, TokenizeBody
from tests.support.checkpoints import write_granite
from tests.support.clusters import start_cluster
from tests.support.tokenizers import write_chat_tokenizer

HELLO = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
VALID = {
    CHAT: {
        "messages": [*HELLO, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c"}],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"a": 1},
    },
    COMPLETIONS: {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, "stop": ["a"], "logit_bias": {"5": 1}},
    "/tokenize": {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}], "tools": [TOOL]},
    "/detokenize": {"tokens": [5, 6]},
}
FIELDS = {
    CHAT: ChatBody.model_fields,
    COMPLETIONS: CompletionBody.model_fields,
    "/tokenize": TokenizeBody.model_fields,
}

NUMBERS = st.integers(-2, 9) | st.sampled_from([2**31, 2**63, -(2**63) - 1, 10**400, 0.5, 1e-320, 1e308, float("nan")])
TEXTS = st.text(max_size=4) | st.sampled_from(["text", "function", "object", "user", "</s>", "\0", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS | st.just("type"), inner, max_size=3),
    max_leaves=5,
)


def keywords(inner):
    names = st.sampled_from(["a", "b", "", 'é"'])
    small = st.integers(0, 3) | st.just(10**6)
    choices = {
        "type": st.sampled_from(["object", "array", "string", "integer", "number", "null", ["string", "null"]]),
        "enum": st.lists(VALUES, max_size=3),
        "const": VALUES,
        "pattern": st.sampled_from(["^a+$", "(?=a)b", "[", "(a|b){0,40}c", "\\p{L}\\b", "^$", "[^\\s\\S]"]),
        "format": st.sampled_from(["date", "email", "uuid", "colour"]),
        "$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/a", "#/nothing", "other.json"]),
        "required": st.lists(names, max_size=2, unique=True),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "multipleOf"], NUMBERS),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties"], small),
        **dict.fromkeys(["properties", "$defs", "patternProperties"], st.dictionaries(names, inner, max_size=3)),
        **dict.fromkeys(["items", "additionalProperties", "not"], inner),
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], st.lists(inner, max_size=3)),
    }
    chosen = st.lists(st.sampled_from(sorted(choices)), max_size=4, unique=True)
    return chosen.flatmap(lambda names: st.fixed_dictionaries({name: choices[name] for name in names}))


SCHEMAS = keywords(st.recursive(st.booleans() | st.just({"type": "integer"}), keywords, max_leaves=6))


@st.composite
def spoilt(draw, value):
    """`value`, with one part of it replaced by anything."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 3)) == 3:
        return draw(VALUES)
    place = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[place] = draw(spoilt(value[place]))
    return changed


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = write_chat_tokenizer(write_granite(tmp_path_factory.mktemp("any")), "hermes")
    with start_cluster(folder, {"max_model_len": 2048, "sampling.max_tokens": 3}) as cluster:
        yield cluster


def served(cluster, path, body):
    """False if it is refused. An error after the status fails the test."""
    connection = http.client.HTTPConnection(*cluster.router.http_address, timeout=60)
    try:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        response = connection.getresponse()
        reply = response.read().decode()
    finally:
        connection.close()
    assert response.status in (200, 400, 404), reply
    if response.status != 200:
        assert json.loads(reply)["error"]["message"]
    elif reply.startswith("data: "):
        assert reply.endswith("data: [DONE]\n\n"), reply[-300:]
    else:
        assert "error" not in json.loads(reply)
    return response.status == 200


@pytest.mark.parametrize("path", VALID)
def test_the_bodies_that_get_spoilt_are_valid(cluster, path):
    assert served(cluster, path, VALID[path])


@settings(max_examples=250, phases=[Phase.generate])
@given(data=st.data(), path=st.sampled_from(list(VALID)))
def test_a_body_with_any_value_in_any_place_is_served_or_refused(cluster, data, path):
    other_field = st.dictionaries(st.sampled_from(list(FIELDS.get(path, ["model"]))), VALUES, min_size=1, max_size=1)
    served(cluster, path, data.draw(spoilt(VALID[path]) | other_field.map(lambda field: VALID[path] | field)))


@pytest.mark.slow
@settings(max_examples=120, phases=[Phase.generate])
@given(schema=SCHEMAS, use=st.sampled_from(["response", "strict tool", "tool"]), seed=st.integers(0, 9))
def test_a_worker_can_run_any_schema_that_the_router_accepts(cluster, schema, use, seed):
    body = {"messages": HELLO, "stream": True, "seed": seed, "max_tokens": 48}
    if use == "response":
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    else:
        parameters = {"properties": {"a": schema}, "required": ["a"], "$defs": {"a": {"type": "string"}}}
        function = {"name": "f", "parameters": parameters, "strict": use == "strict tool"}
        body |= {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    served(cluster, CHAT, body)


@pytest.mark.parametrize(
    "name", ["levels through $ref", "nesting of template options", "optional properties", "tokens to detokenize"]
)
def test_a_request_at_a_limit_is_served(cluster, name):
    [kind] = [kind for kind in oversized(2048) if kind.name == name]
    assert served(cluster, kind.path, kind.body(kind.limit))
