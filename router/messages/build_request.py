"""Building a `GenerateRequest` from plain Python values."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Message, Sampling, Tool, ToolCall, ToolChoice
from moesaic.protos.suggestions import did_you_mean
from moesaic.protos.wording import excerpt
from moesaic.router.messages.content_parts import join_parts

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""A text to continue, a list of chat messages as in OpenAI's API, or a list of token ids."""


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling` in inference.proto, which documents them. None means unset."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    n: int | None
    min_tokens: int | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    bad_words: str | Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    thinking_token_budget: int | None


class RequestOptions(SamplingOptions, total=False):
    """The keyword arguments of a request: the sampling options, and the other fields of `GenerateRequest`.

    `tools` and `tool_choice` are written as for OpenAI's API, and `structured_outputs` as for vLLM's. None means unset.
    """

    json_schema: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    template_options: Mapping[str, Any] | None
    priority: int | None
    structured_outputs: Mapping[str, Any] | None
    # vLLM's older spellings of the keys of structured_outputs.
    guided_json: Mapping[str, Any] | str | None
    guided_regex: str | None
    guided_choice: Sequence[str] | None
    guided_grammar: str | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    cache_salt: str | None
    return_token_ids: bool | None
    return_routed_experts: bool | None
    reasoning_effort: str | None
    model: str | None
    user: str | None


# The fields of the HTTP API that have other names here.
_HTTP_NAMES = {"chat_template_kwargs": "template_options", "response_format": "json_schema"}


def check_option_names(options: Iterable[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            hint = f": use {_HTTP_NAMES[name]}" if name in _HTTP_NAMES else did_you_mean(name, known)
            raise InvalidRequestError(f"'{name}' is not an option{hint}")


def build_request(prompt: Prompt, options: RequestOptions) -> GenerateRequest:
    check_option_names(options, RequestOptions.__annotations__)
    request = GenerateRequest()
    for name, value in _without_guided(options).items():
        if value is None:
            continue
        try:
            field: dict[str, Any] = {name: _CONVERSIONS[name](value) if name in _CONVERSIONS else value}
            if name == "structured_outputs":
                field = _structure_fields(value)
                if field and options.get("json_schema") is not None:
                    raise InvalidRequestError("structured_outputs cannot go with another JSON schema", name)
            if name in SamplingOptions.__annotations__:
                request.sampling.MergeFrom(Sampling(**field))
            else:
                request.MergeFrom(GenerateRequest(**field))
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidRequestError(f"{name} cannot be {excerpt(value)}: {error}", name) from None
    try:
        if isinstance(prompt, str):
            request.prompt = prompt
        elif len(prompt) and isinstance(prompt[0], Mapping):
            request.messages.extend(_message(own, index) for index, own in enumerate(prompt))
        else:
            request.token_ids.extend(prompt)  # type: ignore[arg-type]
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"the prompt is not a text, messages or 32-bit token ids: {error}") from None
    return request


def _without_guided(options: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, with each `guided_` one as a key of `structured_outputs`."""
    others = dict(options)
    for kind in ("json", "regex", "choice", "grammar"):
        name = f"guided_{kind}"
        value = others.pop(name, None)
        structure = others.get("structured_outputs") or {}
        if value is None or not isinstance(structure, Mapping):  # the latter is refused later
            continue
        if structure.get(kind) not in (None, value):
            raise InvalidRequestError(f"{name} differs from structured_outputs.{kind}", name)
        others["structured_outputs"] = {**structure, kind: value}
    return others


def _function(entry: Any, param: str) -> Mapping[str, Any]:
    """The inside of OpenAI's {"type": "function", "function": {"name": ...}}."""
    match entry:
        case {"function": {"name": str()} as function} if entry.get("type") in ("function", None):
            return dict(function)
    raise InvalidRequestError(
        f"{param} takes {{'type': 'function', 'function': {{'name': ...}}}}, not {excerpt(entry)}", param
    )


def _tool(entry: Any) -> Tool:
    function = _function(entry, "tools")
    parameters = json.dumps(function["parameters"]) if function.get("parameters") else ""
    return Tool(
        name=function["name"],
        description=function.get("description"),
        parameters=parameters,
        strict=bool(function.get("strict")),
    )


def _tool_choice(choice: Any) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(mode=choice)
    return ToolChoice(name=_function(choice, "tool_choice")["name"])


def _structure_fields(structure: Any) -> dict[str, Any]:
    """The fields of a request that stand for vLLM's `structured_outputs`."""
    param = "structured_outputs"
    given = {key: value for key, value in structure.items() if value is not None and value is not False}
    given.pop("disable_any_whitespace", None)  # JSON is always written on one line
    given.pop("disable_fallback", None)  # there is only one backend
    for key in given:
        if key not in _STRUCTURE_KINDS:
            suggestion = did_you_mean(str(key), _STRUCTURE_KINDS)
            raise InvalidRequestError(f"'{key!s:.80}' is not supported in {param}{suggestion}", param)
    if len(given) > 1:
        raise InvalidRequestError(f"{param} takes only one of {' and '.join(given)}", param)
    match given:
        case {"json": schema}:
            return {"json_schema": schema if schema and isinstance(schema, str) else json.dumps(schema)}
        case {"json_object": _}:
            return {"json_schema": '{"type": "object"}'}
        case {"choice": str() | Mapping()}:
            raise TypeError("choice must be a list of strings")
    return {param: given} if given else {}


def _as_list(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _not_empty(token_ids: Sequence[int]) -> Sequence[int]:
    """Refuse an empty list. It would travel as an unset field, which allows every token."""
    if not len(token_ids):
        raise ValueError("it would allow no token")
    return token_ids


_STRUCTURE_KINDS = ("choice", "regex", "grammar", "json", "json_object")
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "stop": _as_list,
    "bad_words": _as_list,
    "allowed_token_ids": _not_empty,
    "json_schema": json.dumps,
    "template_options": json.dumps,
    "tools": lambda tools: list(map(_tool, tools)),
    "tool_choice": _tool_choice,
}
_MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"}
# They come back with an earlier answer, or a client library adds them for its own use.
_IGNORED_MESSAGE_FIELDS = {
    *("annotations", "cache_control", "id", "metadata", "parsed"),
    *("provider_specific_fields", "refusal", "status"),
}


def _message(message: Any, index: int) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"a message must have a role and content, not be {excerpt(message)}", "messages")
    if extra := [key for key in message.keys() - _MESSAGE_FIELDS - _IGNORED_MESSAGE_FIELDS if message[key]]:
        suggestion = did_you_mean(str(min(extra)), sorted(_MESSAGE_FIELDS))
        raise InvalidRequestError(f"the message field '{min(extra)}' is not supported{suggestion}", "messages")
    content = message.get("content")
    where = f"messages[{index}].content"
    text, images = join_parts(content, where) if isinstance(content, list | tuple) else (content, [])
    return Message(
        role=message.get("role"),
        content=text,
        images=images,
        name=message.get("name"),
        tool_calls=map(_tool_call, message.get("tool_calls") or ()),
        tool_call_id=message.get("tool_call_id"),
        reasoning=message.get("reasoning") or message.get("reasoning_content"),
    )


def _tool_call(entry: Any) -> ToolCall:
    if isinstance(entry, ToolCall):  # as a reply gave it
        return entry
    function = _function(entry, "tool_calls")
    arguments = function.get("arguments") or ""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(id=entry.get("id"), name=function["name"], arguments=text)
