"""Anthropic's `tools` and `tool_choice`, as the options that the router's core takes."""

import json
from collections.abc import Collection

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.wording import excerpt
from moesaic.router.api.openai.json_pieces import Json
from moesaic.router.messages.build_request import RequestOptions

# The types of the tools that run on Anthropic's servers, without their versions.
_HOSTED = ("advisor", "code_execution", "mcp_toolset", "tool_search_tool", "wait", "web_fetch", "web_search")


def tool_options(tools: list[Json], choice: Json, removed: Collection[str]) -> RequestOptions:
    """The options for these tools, without the hosted ones and those whose names are in `removed`."""
    functions = [_function(tool, index) for index, tool in enumerate(tools) if not _is_hosted(tool)]
    options: RequestOptions = {"tools": [{"function": one} for one in functions if one["name"] not in removed]}
    match choice:
        case {"type": "auto"}:
            pass
        case {"type": "none"}:
            options["tool_choice"] = "none"
        case {"type": "any"}:
            options["tool_choice"] = "required"
        case {"type": "tool", "name": str(name)}:
            if any(_is_hosted(tool) and tool.get("name") == name for tool in tools):
                raise InvalidRequestError(f"tool_choice names the hosted tool '{name:.200}', which cannot run here")
            options["tool_choice"] = {"function": {"name": name}}
        case _:
            raise InvalidRequestError("tool_choice must be of type auto, any, none, or tool with a name", "tool_choice")
    if choice.get("disable_parallel_tool_use"):
        options["parallel_tool_calls"] = False
    return options


def _is_hosted(tool: Json) -> bool:
    return "input_schema" not in tool and str(tool.get("type")).startswith(_HOSTED)


def _function(tool: Json, index: int) -> Json:
    match tool:
        case {"name": str(name), "input_schema": dict(schema)}:
            description = tool.get("description") or ""
            if examples := tool.get("input_examples"):
                description = f"{description}\nExample inputs: {json.dumps(examples, ensure_ascii=False)}"
            return {"name": name, "description": description, "parameters": schema, "strict": tool.get("strict")}
    raise InvalidRequestError(
        f"tools.{index} needs a name and an input_schema, since the model has no built-in tools: {excerpt(tool, 120)}",
        "tools",
    )
