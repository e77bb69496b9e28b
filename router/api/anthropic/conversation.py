"""Anthropic's messages and their content blocks, as the chat messages that the router's core takes."""

import re
from collections.abc import Iterator
from typing import Any

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.wording import excerpt
from moesaic.router.api.anthropic.signatures import thoughts_in
from moesaic.router.api.openai.json_pieces import Json
from moesaic.router.messages.content_parts import from_base64, image_part

# Claude Code begins its system prompt with this line. It changes between requests, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n?")
# Blocks that only Anthropic's servers can read, or that record the work of a hosted tool.
_HOSTED_BLOCK = re.compile(r"redacted_thinking|(server|mcp)_tool_use|\w{1,64}_tool_result")


class Conversation:
    """The chat messages for a body's `system` and `messages`, in the order in which they stand."""

    def __init__(self, system: str | list[Any], messages: list[Json]) -> None:
        self.messages: list[Json] = []
        self.removed_tools: set[str] = set()
        self._add_system(list(_blocks(system, "system")))
        for role, blocks in _turns(messages):
            {"system": self._add_system, "user": self._add_user, "assistant": self._add_assistant}[role](blocks)
        if not self.messages:
            raise InvalidRequestError("messages has no content", "messages")
        if self.messages[-1].get("tool_calls"):
            raise InvalidRequestError("the last message has a tool_use, which a tool_result must follow", "messages")

    @property
    def has_prefill(self) -> bool:
        """Whether the answer continues the last message."""
        return bool(self.messages[-1]["role"] == "assistant")

    def _add_system(self, blocks: list[tuple[str, Any]]) -> None:
        texts = []
        for where, block in blocks:
            match block:
                case {"type": "tool_addition", "tool": {"name": str(name)}}:
                    self.removed_tools.discard(name)
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    self.removed_tools.add(name)
                case _:
                    text = _text(block, where)
                    billing = _BILLING_LINE.match(text)
                    texts.append(text[billing.end() :] if billing else text)
        if content := "\n".join(filter(None, texts)):
            self.messages.append({"role": "system", "content": content})

    def _add_user(self, blocks: list[tuple[str, Any]]) -> None:
        """Add a user's turn. Its tool results come first, since templates expect them straight after their calls."""
        parts = []
        has_results = False
        for where, block in blocks:
            match block:
                case {"type": "tool_result", "tool_use_id": str(call_id)}:
                    self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _result(block, where)})
                    has_results = True
                case _:
                    parts.append(_part(block, where))
        if parts or not has_results:
            self.messages.append({"role": "user", "content": parts})

    def _add_assistant(self, blocks: list[tuple[str, Any]]) -> None:
        texts = []
        thoughts = []
        calls = []
        for where, block in blocks:
            match block:
                case {"type": "thinking", "thinking": str(thinking)}:
                    thoughts.append(thinking or thoughts_in(block.get("signature")))
                case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                    calls.append({"id": call_id, "function": {"name": name, "arguments": arguments or "{}"}})
                case {"type": str(kind)} if _HOSTED_BLOCK.fullmatch(kind):
                    pass
                case _:
                    texts.append(_text(block, where))
        if any(texts) or any(thoughts) or calls:
            fields = {"content": "\n".join(texts), "reasoning": "\n".join(thoughts), "tool_calls": calls}
            self.messages.append({"role": "assistant", **fields})


def _turns(messages: list[Json]) -> list[tuple[str, list[tuple[str, Any]]]]:
    """Each turn's role and blocks. As at Anthropic, the user's or the assistant's messages in a row are one turn."""
    turns: list[tuple[str, list[tuple[str, Any]]]] = []
    for index, message in enumerate(messages):
        role = str(message.get("role")).strip().lower()
        if role not in ("user", "assistant", "system"):
            raise InvalidRequestError(f"messages.{index}.role must be user, assistant or system, not {excerpt(role)}")
        if message.get("tool_calls"):
            raise InvalidRequestError(f"messages.{index}.tool_calls is OpenAI's form: use blocks of type tool_use")
        if not turns or turns[-1][0] != role or role == "system":
            turns.append((role, []))
        turns[-1][1].extend(_blocks(message.get("content"), f"messages.{index}.content"))
    return turns


def _blocks(content: Any, where: str) -> Iterator[tuple[str, Any]]:
    """The blocks of some content, each with its place in the body."""
    if isinstance(content, str):
        yield where, {"type": "text", "text": content}
    elif isinstance(content, list):
        yield from ((f"{where}.{index}", block) for index, block in enumerate(content))
    elif content is not None:
        raise InvalidRequestError(f"{where} must be a string or a list of blocks, not {excerpt(content)}")


def _joined_text(content: Any, where: str) -> str:
    return "\n".join(_text(block, place) for place, block in _blocks(content, where))


def _result(block: Json, where: str) -> list[Json]:
    """The parts of a tool result. Chat templates have no flag for a failed call, so its text says "Error"."""
    parts = [_part(own, place) for place, own in _blocks(block.get("content"), f"{where}.content")]
    if block.get("is_error") or block.get("status") == "failed":
        text = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
        parts.insert(0, {"type": "text", "text": f"Error: {text}"})
    return parts


def _part(block: Any, where: str) -> Json:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return image_part(from_base64(data, f"{where}.source.data"))
        case {"type": "image"}:
            raise InvalidRequestError(f"{where}.source must be of type base64, with data: no URL or file is fetched")
    return {"type": "text", "text": _text(block, where)}


def _text(block: Any, where: str) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _lines(block.get("title"), block.get("context"), text)
        case {"type": "search_result", "content": content}:
            return _lines(block.get("title"), block.get("source"), _joined_text(content, f"{where}.content"))
        case {"type": "image" | "document" as kind}:
            raise InvalidRequestError(f"{where} is a block of type '{kind}', and only plain text is supported there")
    raise InvalidRequestError(
        f"{where} lacks a field, or is a kind of block that is not supported there: {excerpt(block, 120)}"
    )


def _lines(*values: object) -> str:
    return "\n".join(str(value) for value in values if value)
