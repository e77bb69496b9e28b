"""gpt-oss's answers: a run of messages, whose headers name a channel and may name a function to call.

<|channel|>analysis<|message|>thoughts<|end|><|start|>assistant<|channel|>final<|message|>text<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
"""

import re

from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.formats import CHANNEL, END, MESSAGE, TOOL_NAME, ChatFormat
from moesaic.router.chat.parser import extend_call, start_call

_RECIPIENT = re.compile(rf"to=functions\.({TOOL_NAME})", re.ASCII)


class HarmonyParser:
    """Analysis is reasoning, a message to a function is a call, and all else is text."""

    held_space = ""

    def __init__(self, chat: ChatFormat, with_tools: bool) -> None:
        self.calls = 0
        self.may_stop = False
        self._chat, self._with_tools = chat, with_tools
        self._markers = re.compile(f"({chat.in_text(MESSAGE)}|{chat.in_text(END)})")
        self._header: str | None = ""  # None within a message
        self._is_calling = self._is_thinking = False

    @property
    def is_in_call(self) -> bool:
        return self._is_calling

    def push(self, piece: str, reply: GenerateReply, last: bool) -> None:
        chat = self._chat
        for part in filter(None, self._markers.split(piece)):
            if part == chat.in_text(END):
                self._header, self.may_stop = "", False
            elif self._header is None:
                self._write(part.translate(chat.spelling), reply)
            elif part == chat.in_text(MESSAGE):
                self._begin(self._header.translate(chat.spelling), reply)
            else:
                self._header += part
        if last and self._header and self._header.translate(chat.spelling) == self._header != "assistant":
            reply.text += self._header  # the model has written no header at all

    def _begin(self, header: str, reply: GenerateReply) -> None:
        recipient = _RECIPIENT.search(header) if self._with_tools else None
        self._header, self._is_calling, self.may_stop = None, bool(recipient), not recipient
        self._is_thinking = f"{CHANNEL}analysis" in header or "to=" in header
        if recipient:
            start_call(reply, self.calls, recipient[1])
            self.calls += 1

    def _write(self, text: str, reply: GenerateReply) -> None:
        if self._is_calling:
            extend_call(reply, self.calls - 1, text)
        elif self._is_thinking:
            reply.reasoning += text
        else:
            reply.text += text
