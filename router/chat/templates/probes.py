"""What a chat template does with a small conversation. Each question is asked once, when first needed."""

import functools
from typing import Any

import jinja2

_CALL_ID = "probe0000"
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "probe_call", "arguments": {"key": "probe-value"}}}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}


@functools.cache
def shows_in_place(template: str, role: str) -> bool:
    """Whether a message with this role is shown where it stands, if it is not the first."""
    conversations = [("system", "user", "assistant", role, "user"), ("user", role)]
    return all(_is_in_order(template, [_message(*pair) for pair in enumerate(roles)]) for roles in conversations)


@functools.cache
def needs_user_last(template: str) -> bool:
    """Whether the first system message is shown only in a conversation that ends with a user's message."""
    messages = [_message(*pair) for pair in enumerate(("system", "user", "assistant"))]
    instruction = messages[0]["content"]
    longer = _rendered(template, messages)
    return instruction in _rendered(template, messages[:2]) and bool(longer) and instruction not in longer


@functools.cache
def needs_turns(template: str) -> bool:
    """Whether it refuses two messages from the user in a row."""
    messages = [_message(index, "user") for index in range(2)]
    return bool(_rendered(template, messages[:1])) and not _rendered(template, messages)


@functools.cache
def shows_tools(template: str) -> bool:
    return "probe_tool" in _rendered(template, [_message(0, "user")], tools=[_TOOL])


@functools.cache
def shows_calls(template: str) -> bool:
    """Whether an earlier call is shown, with its arguments as JSON."""
    call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    result = {"role": "tool", "content": "result", "tool_call_id": _CALL_ID}
    return '"probe-value"' in _rendered(template, [_message(0, "user"), call, result], tools=[_TOOL])


@functools.cache
def with_effort(template: str, level: str) -> str:
    """A prompt with this `reasoning_effort` and with thinking turned on, or "" if the template refuses it."""
    return _rendered(template, [_message(0, "user")], reasoning_effort=level, enable_thinking=True, thinking=True)


@functools.cache
def words(template: str) -> tuple[frozenset[str], frozenset[str]]:
    """The names that the template's code uses, other than those of attributes, and the strings that it contains."""
    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace"]
    except jinja2.TemplateError:
        return frozenset(), frozenset()
    befores = ["", *(text for _, text in tokens)]
    names = (text for before, (kind, text) in zip(befores, tokens, strict=False) if kind == "name" and before != ".")
    return frozenset(names), frozenset(text[1:-1] for kind, text in tokens if kind == "string")


def _message(index: int, role: str) -> dict[str, Any]:
    return {"role": role, "content": f"probe-{index}-text"}


def _is_in_order(template: str, messages: list[dict[str, Any]]) -> bool:
    text = _rendered(template, messages)
    positions = [text.find(message["content"]) for message in messages]
    return positions[0] >= 0 and positions == sorted(positions)


def _rendered(template: str, messages: list[dict[str, Any]], **variables: Any) -> str:
    """The prompt, or "" if the template refuses the conversation."""
    from transformers.utils.chat_template_utils import render_jinja_template  # takes seconds

    variables |= {"add_generation_prompt": True, "bos_token": "", "eos_token": ""}
    try:
        result: Any = render_jinja_template([messages], chat_template=template, **variables)
    except Exception:  # a template can raise anything
        return ""
    prompts, _ = result
    return str(prompts[0])
