"""Requests that test the router's limits, and requests that are malformed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moesaic.router.api.openai.body_parsing import MAX_CONTAINERS
from moesaic.router.api.openai.routes import MAX_PROMPT_SCORES
from moesaic.router.messages import validation
from moesaic.router.messages.text_limits import tokenize_limit, total_limit
from moesaic.router.prompts import schema_limits

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
_HELLO = [{"role": "user", "content": "Hello"}]
_TOKEN = 70  # an ordinary token in every vocabulary
_CHAIN_LEVELS = 50
_TOOL_FIELDS = 20


@dataclass(frozen=True)
class Oversized:
    """A kind of request that can be built in any size, and the router's limit on that size."""

    name: str
    path: str
    limit: int
    build: Callable[[int], dict[str, Any] | bytes]

    def body(self, size: int) -> bytes:
        body = self.build(size)
        return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()


def oversized(context_tokens: int, word: str = " a") -> list[Oversized]:
    """One kind of request for each limit. `word` must be one token, however often it is repeated."""
    return [
        Oversized(
            "levels through $ref", CHAT, schema_limits.MAX_REFERENCE_DEPTH, lambda n: _with_schema(_reference_chain(n))
        ),
        Oversized("nesting of a tool", CHAT, schema_limits.MAX_NESTING, lambda n: _with_tools([_nested_default(n)])),
        Oversized("nesting of template options", CHAT, schema_limits.MAX_NESTING, _nested_options),
        Oversized(
            "values in a schema", CHAT, schema_limits.MAX_VALUES, lambda n: _with_schema({"enum": list(range(n - 2))})
        ),
        Oversized(
            "characters of a pattern", CHAT, schema_limits.MAX_PATTERN_LENGTH, lambda n: _with_schema(_pattern(n))
        ),
        Oversized(
            "optional properties", CHAT, schema_limits.MAX_OPTIONAL_PROPERTIES, lambda n: _with_schema(_fields(n))
        ),
        Oversized("subschemas of tools", CHAT, schema_limits.MAX_SUBSCHEMAS, _many_tools),
        Oversized("tokens of a prompt", COMPLETIONS, context_tokens - 1, lambda n: _completion(word * n)),
        Oversized("tokens to tokenize", "/tokenize", tokenize_limit(context_tokens), lambda n: _to_tokenize(word * n)),
        Oversized("tokens to detokenize", "/detokenize", tokenize_limit(context_tokens), _to_detokenize),
        Oversized("tokens of all prompts", COMPLETIONS, total_limit(context_tokens), _many_prompts),
        Oversized("answers to six long prompts", COMPLETIONS, validation.MAX_CHOICES, _answers(context_tokens)),
        Oversized("objects and arrays of a body", CHAT, MAX_CONTAINERS, _small_values),
        Oversized("bytes of a body of numbers", CHAT, validation.MAX_REQUEST_BYTES, _numbers),
        Oversized("messages", "/tokenize", validation.MAX_MESSAGES, _messages),
        Oversized("entries of logit_bias", COMPLETIONS, validation.MAX_TOKEN_ENTRIES, _biases),
        Oversized("log-probabilities in a reply", COMPLETIONS, MAX_PROMPT_SCORES, _scored),
    ]


MALFORMED: list[tuple[str, bytes]] = [
    (CHAT, b""),
    (CHAT, b'{"messages": [{"role": "user", "content": "cut sh'),
    (CHAT, b'{"messages": [{"role": "user", "content": "\xff\xfe"}]}'),
    (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}'),
    (CHAT, b"[" * 100_000),
    (CHAT, b'{"messages": [[]], "tools": [{"function": 5}]}'),
    (COMPLETIONS, b'{"prompt": [-1], "temperature": NaN}'),
    (COMPLETIONS, b'{"prompt": "a", "max_tokens": 1e400}'),
    (COMPLETIONS, b'{"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": 5}}}'),
    ("/detokenize", b'{"tokens": [99999999999]}'),
]


def _chat(**fields: Any) -> dict[str, Any]:
    return {"messages": _HELLO, "max_tokens": 8, "temperature": 0} | fields


def _completion(prompt: object, **fields: Any) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": 1, "temperature": 0} | fields


def _with_schema(schema: dict[str, Any]) -> dict[str, Any]:
    return _chat(response_format={"type": "json_schema", "json_schema": {"name": "shape", "schema": schema}})


def _with_tools(parameters: list[dict[str, Any]]) -> dict[str, Any]:
    functions = ({"name": f"tool_{number}", "parameters": one} for number, one in enumerate(parameters))
    return _chat(tools=[{"type": "function", "function": one} for one in functions], tool_choice="required")


def _reference_chain(levels: int) -> dict[str, Any]:
    """Arrays of arrays, in definitions that each end in a reference to the next."""
    definitions: dict[str, Any] = {}
    inner: dict[str, Any] = {"type": "integer"}
    for level in range(1, levels):
        if level % _CHAIN_LEVELS and level < levels - 1:
            inner = {"type": "array", "items": inner}
        else:
            definitions[f"d{level}"] = inner
            inner = {"$ref": f"#/$defs/d{level}"}
    return inner | {"$defs": definitions}


def _nested(levels: int) -> Any:
    """Many numbers deep down, where a template that indents makes each of them a long line."""
    value: Any = [0] * 40_000
    for _ in range(levels - 1):
        value = [value]
    return value


def _nested_default(levels: int) -> dict[str, Any]:
    return {"type": "object", "default": _nested(levels - 1)}


def _nested_options(levels: int) -> dict[str, Any]:
    return _chat(chat_template_kwargs={"controls": _nested(levels - 1)})


def _pattern(characters: int) -> dict[str, Any]:
    return {"type": "string", "pattern": "a?" * (characters // 2) + "b" * (characters % 2)}


def _fields(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"field_{number}": {"type": "string"} for number in range(count)}}


def _many_tools(subschemas: int) -> dict[str, Any]:
    whole, rest = divmod(subschemas, _TOOL_FIELDS + 1)
    return _with_tools([_fields(_TOOL_FIELDS)] * whole + ([_fields(rest - 1)] if rest else []))


def _to_tokenize(text: str) -> dict[str, Any]:
    return {"prompt": text, "add_special_tokens": False}


def _to_detokenize(tokens: int) -> dict[str, Any]:
    return {"tokens": [_TOKEN] * tokens}


def _many_prompts(tokens: int) -> dict[str, Any]:
    whole, rest = divmod(tokens, 2000)
    return _completion([[_TOKEN] * 2000] * whole + ([[_TOKEN] * rest] if rest else []))


def _answers(context_tokens: int) -> Callable[[int], dict[str, Any]]:
    length = min(40_000, context_tokens - 1)
    return lambda answers: _completion([[_TOKEN + number] * length for number in range(6)], n=answers)


def _small_values(containers: int) -> dict[str, Any]:
    return _chat(metadata=[[]] * (containers - 4))


def _numbers(size_bytes: int) -> bytes:
    start = json.dumps(_chat(metadata=[0])).encode().removesuffix(b"]}")
    pairs, spaces = divmod(size_bytes - len(start) - 2, 2)
    return start + b",0" * pairs + b" " * spaces + b"]}"


def _messages(count: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": "a"}] * count}


def _biases(entries: int) -> dict[str, Any]:
    return _completion("Hello", logit_bias=dict.fromkeys(range(entries), 1), n=validation.MAX_CHOICES)


def _scored(scores: int) -> dict[str, Any]:
    """128 answers that each score their prompt, with 15 alternatives beside each token."""
    tokens = -(-scores // (128 * 16))
    return _completion([_TOKEN] * tokens, echo=True, logprobs=15, n=128, max_tokens=0)
