"""Splitting an answer, as it streams, into thoughts, text and tool calls."""

import enum
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Protocol

from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.formats import END_THINK, THINK, ChatFormat, unmarked_call
from moesaic.router.text.stop_strings import start_of_partial

# The grammar allows a call no other form.
_CALL_HEADER = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')


class Opening(enum.Enum):
    """How an answer begins."""

    TEXT = enum.auto()
    MAY_THINK = enum.auto()
    THINKING = enum.auto()  # the template has written the marker

    @classmethod
    def after(cls, prompt: str, chat: ChatFormat) -> "Opening":
        ending = prompt[-64:].rstrip()
        if not chat.thinks or ending.endswith(END_THINK):
            return cls.TEXT
        return cls.THINKING if ending.endswith(THINK) else cls.MAY_THINK


class Parser(Protocol):
    calls: int
    may_stop: bool  # whether what comes next is thoughts or text

    @property
    def is_in_call(self) -> bool:
        """Whether a call has begun whose arguments are not yet whole."""

    @property
    def held_space(self) -> str:
        """The white space at the end of the text, which is held back in case a marker follows."""

    def push(self, piece: str, reply: GenerateReply, last: bool) -> None:
        """Add to `reply` what is now certain."""


def start_call(reply: GenerateReply, index: int, name: str) -> None:
    reply.tool_calls.add(index=index, id=f"call_{secrets.token_hex(12)}", name=name)


def extend_call(reply: GenerateReply, index: int, arguments: str) -> None:
    (reply.tool_calls[-1] if reply.tool_calls else reply.tool_calls.add(index=index)).arguments += arguments


class AnswerParser:
    """The result does not depend on how the text is cut into pieces. White space beside a marker is dropped."""

    def __init__(
        self, chat: ChatFormat, opening: Opening, tool_names: Sequence[str], text_is_json: bool = False
    ) -> None:
        """JSON is the whole answer, so a marker inside it is only text."""
        self._text_is_json = text_is_json
        self.calls = 0
        self.may_stop = True
        self._chat = chat
        self._openers = [chat.in_text(marker) for marker in chat.tools.openers] if tool_names and chat.tools else []
        self._tool_names = tool_names
        may_omit_opener = tool_names and chat.tools and chat.tools.may_omit_opener and not text_is_json
        self._answer = self._unmarked if may_omit_opener else self._text  # the state in which the answer begins
        states = {Opening.TEXT: self._answer, Opening.MAY_THINK: self._beginning, Opening.THINKING: self._thoughts}
        # A state reads what it can of `_held`, and returns whether it has moved on to another.
        self._state: Callable[[GenerateReply, bool], bool] = states[opening]
        self._held = ""
        self._after_marker = opening is Opening.THINKING
        self._depth, self._in_string, self._escaped = 0, False, False

    @property
    def is_in_call(self) -> bool:
        return self._state == self._arguments or (self._state == self._header and '"' in self._held)

    @property
    def held_space(self) -> str:
        return self._held.removesuffix(self._held.lstrip()) if self._state == self._text else ""

    def push(self, piece: str, reply: GenerateReply, last: bool) -> None:
        self._held += piece
        while self._state(reply, last):
            pass

    def _beginning(self, reply: GenerateReply, last: bool) -> bool:
        start, marker = self._held.lstrip(), self._chat.in_text(THINK)
        if start.startswith(marker):
            self._state, self._held, self._after_marker = self._thoughts, start.removeprefix(marker), True
        elif last or not marker.startswith(start):
            self._state = self._answer
        else:
            return False
        return True

    def _thoughts(self, reply: GenerateReply, last: bool) -> bool:
        text, ended = self._read_until([self._chat.in_text(END_THINK)], last)
        reply.reasoning += text
        if ended:
            self._state = self._answer
        return ended

    def _unmarked(self, reply: GenerateReply, last: bool) -> bool:
        """The start of the answer is held back for as long as it could be calls."""
        start = "".join(self._held.split()).removeprefix("[")
        headers = {f'{{"name":"{name}","arguments":': name for name in self._tool_names}
        named = [name for header, name in headers.items() if start.startswith(header)]
        if named and re.match(unmarked_call(named), self._held):
            self._state, self.may_stop = self._header, False
        elif last or named or not any(header.startswith(start) for header in headers):
            self._state = self._text
        else:
            return False
        return True

    def _text(self, reply: GenerateReply, last: bool) -> bool:
        if self._text_is_json and (start := self._held.lstrip()):
            self._openers = [opener for opener in self._openers if opener.startswith(start[: len(opener)])]
        text, ended = self._read_until(self._openers, last)
        reply.text += text
        if ended:
            self._state, self.may_stop = self._header, False
        return ended

    def _header(self, reply: GenerateReply, last: bool) -> bool:
        if not (match := _CALL_HEADER.search(self._held)):
            return False
        start_call(reply, self.calls, match[1])
        self.calls += 1
        self._state, self._held = self._arguments, self._held[match.end() :]
        return True

    def _arguments(self, reply: GenerateReply, last: bool) -> bool:
        end = next((place + 1 for place, letter in enumerate(self._held) if self._closes_object(letter)), None)
        piece, self._held = self._held[:end], self._held[end:] if end else ""
        if piece:
            extend_call(reply, self.calls - 1, piece.translate(self._chat.spelling))
        if end:
            self._state = self._header
        return bool(end)

    def _closes_object(self, letter: str) -> bool:
        if self._escaped:
            self._escaped = False
        elif letter == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = letter == "\\"
        elif letter in "{}":
            self._depth += 1 if letter == "{" else -1
            return not self._depth
        return False

    def _read_until(self, markers: Sequence[str], last: bool) -> tuple[str, bool]:
        """The text that is known to come before any of the markers, and whether one has come."""
        text = self._held.lstrip() if self._after_marker else self._held
        if found := [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]:
            start, marker = min(found)
            self._held, self._after_marker = text[start + len(marker) :], True
            return text[:start].rstrip().translate(self._chat.spelling), True
        certain = text
        if markers and not last:
            certain = text[: min(start_of_partial(text, marker) for marker in markers)].rstrip()
        self._held, self._after_marker = text[len(certain) :], self._after_marker and not certain
        return certain.translate(self._chat.spelling), False
