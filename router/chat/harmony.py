"""gpt-oss's answers: a run of messages, whose headers name a channel and may name a function to call.

<|channel|>analysis<|message|>thoughts<|end|><|start|>assistant<|channel|>final<|message|>text<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
"""

import re
from collections import deque
from typing import Any

from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.formats import CHANNEL, END, MESSAGE, ChatFormat
from moesaic.router.chat.parser import start_call

_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")

_INSTRUCTING = ("system", "developer")


def regroup(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Its template drops instructions behind the first message and calls behind a message's first, and credits a
    result to the last call. So all instructions come first, and each call has a message, with its result behind it.
    """
    instructions = [message["content"] for message in messages if message["role"] in _INSTRUCTING]
    regrouped: list[Any] = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    left = deque(message for message in messages if message["role"] not in _INSTRUCTING)
    while left:
        message, results = left.popleft(), []
        if not (calls := message.get("tool_calls")):
            regrouped.append(message)
            continue
        while left and left[0]["role"] == "tool":
            results.append(left.popleft())
        for index, call in enumerate(calls):
            regrouped.append(({"role": message["role"], "content": ""} if index else message) | {"tool_calls": [call]})
            if own := next((own for own in results if own.get("tool_call_id", call["id"]) == call["id"]), None):
                regrouped.append(results.pop(results.index(own)))
        regrouped += results
    return regrouped


class HarmonyParser:
    """Analysis is reasoning, a message to a function is a call, and all else is text."""

    def __init__(self, chat: ChatFormat, with_tools: bool) -> None:
        self.signs_by_token = chat.signs_by_token
        self.calls = 0
        self.may_stop = False
        self._chat, self._with_tools = chat, with_tools
        self._markers = re.compile(f"({chat.in_text(MESSAGE)}|{chat.in_text(END)})")
        self._header: str | None = ""  # None within a message
        self._is_calling = self._is_thinking = False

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
            (reply.tool_calls[-1] if reply.tool_calls else reply.tool_calls.add(index=self.calls - 1)).arguments += text
        elif self._is_thinking:
            reply.reasoning += text
        else:
            reply.text += text
