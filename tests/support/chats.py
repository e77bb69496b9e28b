"""A small conversation with tools."""

import json

HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": {"properties": {"q": {"type": "string"}}}}},
    {"type": "function", "function": {"name": "ping"}},
]
ARGUMENTS = json.dumps({"q": 'a "}" \\ 猫 {'}, ensure_ascii=False)
FIND, PING = f'{{"name": "find", "arguments": {ARGUMENTS}}}', '{"name": "ping", "arguments": {}}'
CALLS = {
    "hermes": f"<tool_call>\n{FIND}\n</tool_call>\n<tool_call>\n{PING}\n</tool_call>",
    "granite": f"<|tool_call|>[{FIND}, {PING}]",
}


def parts(reply):
    return reply.reasoning, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]
