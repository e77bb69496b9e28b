"""A small conversation with tools."""

import json

HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": {"properties": {"q": {"type": "string"}}}}},
    {"type": "function", "function": {"name": "ping"}},
]
ARGUMENTS = json.dumps({"q": 'a "}" \\ 猫 {'}, ensure_ascii=False)


def parts(reply):
    return reply.reasoning, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]
