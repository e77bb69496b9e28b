"""Writing a `GenerateRequest` as the body of a request to OpenAI's API."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pydantic_core

from moesaic.protos.errors import UnavailableError
from moesaic.protos.inference_pb2 import GenerateRequest, Message, Tool

Json: TypeAlias = dict[str, Any]

# A field that is in none of these tables makes a request stay here, so a new field is never dropped by mistake.
_STANDARD = {
    *("prompt", "max_tokens", "temperature", "top_p", "frequency_penalty", "presence_penalty", "seed", "stop", "n"),
    *("parallel_tool_calls", "reasoning_effort", "user"),
}
# vLLM's additions to the API, with the values at which they ask for nothing.
_EXTENSIONS: Json = {
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "ignore_eos": False,
    "min_tokens": 0,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "bad_words": [],
    "thinking_token_budget": None,
    "continue_final_message": False,
    "add_generation_prompt": True,
    "add_special_tokens": None,
    "cache_salt": "",
}
_DROPPED = {"model", "priority", "sampling"}  # the first two mean nothing there, and the last is taken apart


class InexpressibleError(UnavailableError):
    """The other server might not answer the request as it was meant. The message continues a sentence about it."""


@dataclass
class RequestBody:
    """A request to OpenAI's API, without its model."""

    route: str
    fields: Json = field(default_factory=dict)
    extensions: Json = field(default_factory=dict)  # a server that does not know them might ignore them silently


def request_body(request: GenerateRequest) -> RequestBody:
    is_chat = bool(request.messages)
    if not is_chat and not request.sampling.HasField("max_tokens"):
        raise InexpressibleError("would cut the answer to a prompt without max_tokens at 16 tokens")
    body = RequestBody("chat/completions" if is_chat else "completions")
    body.fields |= {"stream": True, "stream_options": {"include_usage": True}}
    for descriptor, value in (*request.ListFields(), *request.sampling.ListFields()):
        name = descriptor.name
        if name in ("stop", "bad_words"):
            value = list(value)
        match name:
            case "messages":
                body.fields[name] = list(map(_message, value))
            case "tools":
                body.fields[name] = list(map(_tool, value))
            case "tool_choice":
                named = {"type": "function", "function": {"name": value.name}}
                body.fields[name] = named if value.name else value.mode or "auto"
            case "json_schema":
                schema = {"name": "answer", "schema": _parse(value), "strict": True}
                is_any_object = schema["schema"] == {"type": "object"}
                form = {"type": "json_object"} if is_any_object else {"type": "json_schema", "json_schema": schema}
                (body.fields if is_chat else body.extensions)["response_format"] = form
            case "structured_outputs":
                for kind, form in value.ListFields():
                    body.extensions[name] = {kind.name: list(form) if kind.name == "choice" else form}
            case "template_options":
                if options := _parse(value):
                    body.extensions["chat_template_kwargs"] = options
            case _ if name in _STANDARD:
                body.fields[name] = value
            case _ if name in _EXTENSIONS:
                if value != _EXTENSIONS[name]:
                    body.extensions[name] = value
            case _ if name not in _DROPPED:
                raise InexpressibleError(f"cannot be sent {name}")
    if request.continue_final_message:  # vLLM wants to be told this too
        body.extensions["add_generation_prompt"] = False
    if not request.tools:  # OpenAI refuses these without tools, and then they ask for nothing
        body.fields.pop("parallel_tool_calls", None)
        if body.fields.get("tool_choice") in ("auto", "none"):
            del body.fields["tool_choice"]
    return body


def _message(message: Message) -> Json:
    fields: Json = {"role": message.role, "content": message.content}
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
        "tool_calls": [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments or "{}"}}
            for call in message.tool_calls
        ],
    }
    return fields | {name: value for name, value in optional.items() if value}


def _tool(tool: Tool) -> Json:
    parameters = _parse(tool.parameters) if tool.parameters else {"type": "object", "properties": {}}
    optional = {"description": tool.description, "parameters": parameters, "strict": tool.strict}
    function = {"name": tool.name} | {name: value for name, value in optional.items() if value}
    return {"type": "function", "function": function}


def _parse(text: str) -> Any:
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        raise InexpressibleError("cannot be sent a schema or options that are not JSON, or nest too deeply") from None
