"""A request's messages and tools, in the form that chat templates expect."""

import json
from collections import deque
from typing import Any

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Message, Tool, ToolCall
from moesaic.router.chat.formats import MARKERS, ChatFormat
from moesaic.router.chat.tool_results import in_call_order
from moesaic.router.text.special_tokens import Hide

NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'
_INSTRUCTING = ("system", "developer")
_ROLES = {role: role for role in (*_INSTRUCTING, "user", "assistant", "tool")} | {"function": "tool"}


def json_object(text: str, what: str, param: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}", param) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object", param)
    return value


def offered_tools(request: GenerateRequest) -> list[Tool]:
    """With a tool_choice of none the model does not see them, which is the sure way to get no call."""
    return [] if request.tool_choice.mode == "none" else list(request.tools)


def parameters_of(tool: Tool) -> dict[str, Any]:
    return json_object(tool.parameters or NO_ARGUMENTS, f"the parameters of the tool '{tool.name}'", "tools")


def template_inputs(
    request: GenerateRequest, chat: ChatFormat, hide: Hide
) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """The messages, the tools and any further variables. All that the client wrote goes through `hide`."""
    tools: list[Any] = [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": parameters_of(t)}}
        for t in offered_tools(request)
    ]
    has_calls = any(message.tool_calls for message in request.messages)
    if (tools or has_calls) and not (chat.tools or chat.is_harmony):
        raise InvalidRequestError(
            "this model's chat template has neither Granite's, Hermes' nor gpt-oss's tool calls",
            "tools" if tools else "messages",
        )
    options = json_object(request.template_options or "{}", "template_options", "chat_template_kwargs")
    if "reasoning_effort" in options and "reasoning_effort" not in chat.template:
        raise InvalidRequestError("this model's chat template has no reasoning_effort", "reasoning_effort")
    messages = [_message(message, chat, hide) for message in in_call_order(map(_with_known_role, request.messages))]
    if chat.is_harmony:
        messages = _regroup(messages)
        for tool in tools:
            _spell_defaults(tool["function"]["parameters"])
    return messages, hide(tools, ()), hide(options, ())


def _regroup(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """gpt-oss's template drops instructions behind the first message and calls behind a message's first, and credits
    a result to the last call. So all instructions come first, and each call has a message, with its result behind it.
    """
    instructions = [message["content"] for message in messages if message["role"] in _INSTRUCTING]
    regrouped: list[Any] = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    left = deque(message for message in messages if message["role"] not in _INSTRUCTING)
    while left:
        message, results = left.popleft(), []
        if not (calls := message.get("tool_calls")):
            regrouped.append(message)
            continue
        while left and left[0]["role"] == "tool":
            results.append(left.popleft())
        for index, call in enumerate(calls):
            regrouped.append(({"role": message["role"], "content": ""} if index else message) | {"tool_calls": [call]})
            if own := next((own for own in results if own.get("tool_call_id", call["id"]) == call["id"]), None):
                regrouped.append(results.pop(results.index(own)))
        regrouped += results
    return regrouped


def _spell_defaults(parameters: dict[str, Any]) -> None:
    """gpt-oss's template joins the default of a choice to its text as it is, which fails unless that is a string."""
    properties = parameters.get("properties")
    for own in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(own, dict) and (own.get("enum") or own.get("oneOf"))
        if is_choice and not isinstance(own.get("default", ""), str):
            own["default"] = json.dumps(own["default"])


def _with_known_role(message: Message) -> Message:
    """A role that is not one of OpenAI's stays as it is, since the template may know it."""
    if not message.role:
        raise InvalidRequestError("every message needs a role", "messages")
    role = _ROLES.get(message.role.strip().lower(), message.role)
    if role == message.role:
        return message
    renamed = Message()
    renamed.CopyFrom(message)
    renamed.role = role
    return renamed


def _message(message: Message, chat: ChatFormat, hide: Hide) -> dict[str, Any]:
    unknown_role = message.role == "developer" and not any(f"{q}developer{q}" in chat.template for q in "'\"")
    optional = {"name": message.name, "tool_call_id": message.tool_call_id, "reasoning_content": message.reasoning}
    entry: dict[str, Any] = {"role": "system" if unknown_role else message.role, "content": message.content}
    entry |= {name: value for name, value in optional.items() if value}
    if chat.is_harmony and message.reasoning:
        entry["thinking"] = message.reasoning
        if message.tool_calls and message.content:  # its template takes one of the two before a call
            entry |= {"thinking": f"{message.reasoning}\n{message.content}", "content": ""}
    # Instructions name the markers of thoughts and calls, and earlier answers hold them.
    kept = MARKERS if message.role in (*_INSTRUCTING, "assistant") else ()
    entry = {name: hide(value, kept if name == "content" else ()) for name, value in entry.items()}
    if calls := [hide({"name": call.name, "arguments": _arguments(call)}, ()) for call in message.tool_calls]:
        if chat.tools and "tool_calls" not in chat.template:  # it would leave them out
            entry["content"] += chat.tools.write([json.dumps(call, ensure_ascii=False) for call in calls])
        else:
            ids = (hide(call.id, ()) for call in message.tool_calls)
            entry["tool_calls"] = [
                {"id": i, "type": "function", "function": c} for i, c in zip(ids, calls, strict=True)
            ]
    return entry


def _arguments(call: ToolCall) -> Any:
    """Templates expect an object. Arguments that were cut short stay as text, so that the conversation can go on."""
    try:
        return json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments
