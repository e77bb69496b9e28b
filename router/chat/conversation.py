"""A request's messages and tools, in the form that chat templates expect."""

import json
from typing import Any

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Message, Tool, ToolCall
from moesaic.router.chat.formats import ChatFormat
from moesaic.router.chat.harmony import regroup

NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'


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


def template_inputs(request: GenerateRequest, chat: ChatFormat) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """The messages, the tools and any further variables."""
    tools = [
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
    messages = [_message(message, chat) for message in request.messages]
    return regroup(messages) if chat.is_harmony else messages, tools, options


def _message(message: Message, chat: ChatFormat) -> dict[str, Any]:
    if not message.role:
        raise InvalidRequestError("every message needs a role", "messages")
    unknown_role = message.role == "developer" and not any(f"{q}developer{q}" in chat.template for q in "'\"")
    optional = {"name": message.name, "tool_call_id": message.tool_call_id, "reasoning_content": message.reasoning}
    entry: dict[str, Any] = {"role": "system" if unknown_role else message.role, "content": message.content}
    entry |= {name: value for name, value in optional.items() if value}
    if chat.is_harmony and message.reasoning:
        entry["thinking"] = message.reasoning
        if message.tool_calls and message.content:  # its template takes one of the two before a call
            entry |= {"thinking": f"{message.reasoning}\n{message.content}", "content": ""}
    if calls := [{"name": call.name, "arguments": _arguments(call)} for call in message.tool_calls]:
        if chat.tools and "tool_calls" not in chat.template:  # it would leave them out
            entry["content"] += chat.tools.write([json.dumps(call, ensure_ascii=False) for call in calls])
        else:
            ids = (call.id for call in message.tool_calls)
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
