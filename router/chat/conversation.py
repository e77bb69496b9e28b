"""A request's messages and tools, in the form that chat templates expect."""

import json
from typing import Any

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Message, Tool, ToolCall
from moesaic.router.chat.format import ChatFormat, TemplateMessage
from moesaic.router.chat.templates.effort import with_reasoning_effort
from moesaic.router.chat.templates.instructions import INSTRUCTION_ROLES, with_instructions_in_place
from moesaic.router.chat.tool_results import in_call_order
from moesaic.router.messages.json_fields import json_object, parameters_of
from moesaic.router.text.special_tokens import Hide

_ROLES = {role: role for role in (*INSTRUCTION_ROLES, "user", "assistant", "tool")} | {"function": "tool"}


def offered_tools(request: GenerateRequest) -> list[Tool]:
    """The tools that the model is shown. With a tool_choice of "none" it sees none, so it surely makes no call."""
    return [] if request.tool_choice.mode == "none" else list(request.tools)


def template_inputs(
    request: GenerateRequest, chat_format: ChatFormat, hide: Hide
) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """The template's messages, tools and further variables. Everything that the client wrote goes through `hide`."""
    tools: list[Any] = [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": parameters_of(t)}}
        for t in offered_tools(request)
    ]
    has_calls = any(message.tool_calls for message in request.messages)
    if (tools or has_calls) and not chat_format.has_tools:
        raise InvalidRequestError(
            "this model's chat template has no tool calls in a supported format", "tools" if tools else "messages"
        )
    options = json_object(request.template_options or "{}", "template_options", "chat_template_kwargs")
    options = with_reasoning_effort(options, request.reasoning_effort, chat_format.template)
    ordered = in_call_order(map(_with_known_role, request.messages))
    messages = [_message(message, chat_format, hide) for message in ordered]
    tools = list(map(chat_format.adapt_tool, tools))
    options = chat_format.tool_variables([tool["function"] for tool in tools]) | options
    tools = hide(tools, ())
    messages = with_instructions_in_place(messages, chat_format.template)
    if tools and (text := chat_format.tools_as_text([tool["function"] for tool in tools])):
        messages = _with_instruction(messages, text)
    return chat_format.adapt_messages(messages), tools, hide(options, ())


def _with_instruction(messages: list[TemplateMessage], text: str) -> list[TemplateMessage]:
    if messages and messages[0]["role"] in INSTRUCTION_ROLES:
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _with_known_role(message: Message) -> Message:
    """The message with OpenAI's spelling of its role. Any other role stays as it is, since the template may know it."""
    if not message.role:
        raise InvalidRequestError("every message needs a role", "messages")
    role = _ROLES.get(message.role.strip().lower(), message.role)
    if role == message.role:
        return message
    renamed = Message()
    renamed.CopyFrom(message)
    renamed.role = role
    return renamed


def _message(message: Message, chat_format: ChatFormat, hide: Hide) -> TemplateMessage:
    role = message.role
    if role == "developer" and not any(f"{quote}developer{quote}" in chat_format.template for quote in "'\""):
        role = "system"
    optional = {"name": message.name, "tool_call_id": message.tool_call_id, "reasoning_content": message.reasoning}
    fields = {"role": role, "content": message.content}
    fields |= {name: value for name, value in optional.items() if value}
    fields |= chat_format.message_fields(message)
    kept = chat_format.quotable_markers if message.role in (*INSTRUCTION_ROLES, "assistant") else ()
    entry = {name: hide(value, kept if name == "content" else ()) for name, value in fields.items()}
    if not message.tool_calls:
        return entry
    functions = [hide({"name": call.name, "arguments": _arguments(call)}, ()) for call in message.tool_calls]
    if text := chat_format.calls_as_text(functions):
        entry["content"] += text
    else:
        entry["tool_calls"] = [
            {"id": hide(call.id, ()), "type": "function", "function": function}
            for call, function in zip(message.tool_calls, functions, strict=True)
        ]
    return entry


def _arguments(call: ToolCall) -> Any:
    """The call's arguments, parsed. Those that were cut short stay as text, so that the conversation can go on."""
    try:
        return json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments
