"""Harmony, the format of gpt-oss.

<|channel|>analysis<|message|>thoughts<|end|><|start|>assistant<|channel|>final<|message|>text<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
"""

import json
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from moesaic.protos.inference_pb2 import GenerateReply, GenerateRequest, Message
from moesaic.router.chat.format import AllowedAnswer, AnswerStyle, ChatFormat, Opening, TemplateMessage
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.chat.markers import Markers
from moesaic.router.chat.parser import Parser, extend_call, start_call, usual_call_id
from moesaic.router.chat.templates.instructions import INSTRUCTION_ROLES
from moesaic.router.grammar.rules import either
from moesaic.router.messages.validation import TOOL_NAME

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_CALL = "<|call|>"
_RECIPIENT = re.compile(rf"to=functions\.({TOOL_NAME})", re.ASCII)


class HarmonyFormat(ChatFormat):
    """A format in which an answer is a series of messages, whose headers name a channel and may name a function."""

    marker_texts = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END, _CALL)
    stop_markers = (_CALL,)  # some revisions of the checkpoint do not list it

    @classmethod
    def matches(cls, template: str, added_ids: Mapping[str, int]) -> bool:
        return _CHANNEL in template and all(marker in added_ids for marker in cls.marker_texts)

    def message_fields(self, message: Message) -> dict[str, str]:
        if not message.reasoning:
            return {}
        if message.tool_calls and message.content:  # before a call, the template takes thoughts or text, not both
            return {"thinking": f"{message.reasoning}\n{message.content}", "content": ""}
        return {"thinking": message.reasoning}

    def adapt_messages(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Join the opening instructions, and give each call a message of its own, followed by its result.

        The template drops instructions that are not in the first message, and all but the first call of a message. It
        also takes every result to belong to the last call.
        """
        remaining = deque(messages)
        instructions = []
        while remaining and remaining[0]["role"] in INSTRUCTION_ROLES:
            instructions.append(remaining.popleft()["content"])
        adapted = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
        while remaining:
            message = remaining.popleft()
            results = []
            while message.get("tool_calls") and remaining and remaining[0]["role"] == "tool":
                results.append(remaining.popleft())
            adapted += _one_call_each(message, results)
        return adapted

    def adapt_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """The template appends the default of a choice to a string, which fails unless the default is a string too."""
        properties = tool["function"]["parameters"].get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
            if is_choice and not isinstance(schema.get("default", ""), str):
                schema["default"] = json.dumps(schema["default"])
        return tool

    def thought_markers(self, opening: Opening) -> tuple[str, str]:
        return f"{_CHANNEL}analysis{_MESSAGE}", f"{_END}{_START}assistant{_CHANNEL}final{_MESSAGE}"

    def needs_grammar(self, request: GenerateRequest) -> bool:
        """When gpt-oss sees earlier calls, it may call again though it has no tools, which would leave no answer."""
        return any(message.tool_calls for message in request.messages)

    def answer_rule(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> str:
        """An answer has at most one call, whose recipient may stand before or after its channel."""
        pieces = builder.pieces
        gap = builder.json.style.gap

        def earlier_message(channel: str) -> str:
            return f"{pieces([_CHANNEL, channel, _MESSAGE])} {builder.text_until(_END)} {pieces([_START, 'assistant'])}"

        last_messages = [f"{pieces([_CHANNEL, 'final', _MESSAGE])} {allowed.text_rule}"] if allowed.text_rule else []
        content_type = f'(" json" | " "? {pieces([_CONSTRAIN, "json"])})?'
        for tool in allowed.tools:
            recipient = f" to=functions.{tool.name}"
            header = f"{pieces([_CHANNEL, 'commentary', recipient])} | {pieces([recipient, _CHANNEL, 'commentary'])}"
            arguments = builder.arguments(tool)
            last_messages.append(f"({header}) {content_type} {pieces([_MESSAGE])} {gap} {arguments} {gap}")
        preamble = f"({earlier_message('commentary')})?" if allowed.tools and allowed.has_free_text else ""
        return f"({earlier_message('analysis')})* {preamble} {either(last_messages)}"

    def new_parser(self, style: AnswerStyle) -> Parser:
        return _Parser(self.markers, style)


def _one_call_each(message: TemplateMessage, results: list[TemplateMessage]) -> list[TemplateMessage]:
    """A message for each call of `message`, each followed by its result. Results that belong to no call come last."""
    if not (calls := message.get("tool_calls")):
        return [message]
    messages = []
    for index, call in enumerate(calls):
        fields = {"role": message["role"], "content": ""} if index else message
        messages.append(fields | {"tool_calls": [call]})
        for position, result in enumerate(results):
            if result.get("tool_call_id", call["id"]) == call["id"]:
                messages.append(results.pop(position))
                break
    return messages + results


class _Parser:
    """Reads the analysis channel as thoughts, a message to a function as a call, and everything else as text."""

    held_space = ""

    def __init__(self, markers: Markers, style: AnswerStyle) -> None:
        self.call_count = 0
        self.may_stop = False
        self.is_in_call = False
        self._markers = markers
        self._has_tools = bool(style.tool_names)
        self._id_seed = style.id_seed
        self._header_end = markers.in_text(_MESSAGE)
        self._message_end = markers.in_text(_END)
        self._boundaries = re.compile(f"({self._header_end}|{self._message_end})")
        self._header: str | None = ""  # None while the body of a message is read
        self._is_in_thoughts = False  # the last body that began

    @property
    def is_thinking(self) -> bool:
        """The header of thoughts counts once it names their channel. The header after them does not count."""
        if self._header:
            return self._header.endswith("analysis")
        return self._is_in_thoughts and not self.is_in_call

    def push(self, piece: str, reply: GenerateReply, last: bool) -> None:
        spell_out = self._markers.spell_out
        for part in filter(None, self._boundaries.split(piece)):
            if part == self._message_end:
                self._header = ""
                self.may_stop = False
            elif self._header is None:
                self._write(spell_out(part), reply)
            elif part == self._header_end:
                self._begin_body(spell_out(self._header), reply)
            else:
                self._header += part
        if last and self._header and self._header != "assistant" and spell_out(self._header) == self._header:
            reply.text += self._header  # it has no marker, so the model has written text without any header

    def _begin_body(self, header: str, reply: GenerateReply) -> None:
        recipient = _RECIPIENT.search(header) if self._has_tools else None
        self._header = None
        self.is_in_call = bool(recipient)
        self.may_stop = not recipient
        self._is_in_thoughts = f"{_CHANNEL}analysis" in header or "to=" in header
        if recipient:
            start_call(reply, self.call_count, recipient[1], usual_call_id(self._id_seed, self.call_count))
            self.call_count += 1

    def _write(self, text: str, reply: GenerateReply) -> None:
        if self.is_in_call:
            extend_call(reply, self.call_count - 1, text)
        elif self._is_in_thoughts:
            reply.reasoning += text
        else:
            reply.text += text
