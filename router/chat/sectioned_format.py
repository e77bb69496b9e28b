"""The base of most chat formats, and its parser."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.format import AllowedAnswer, AnswerStyle, ChatFormat, Opening
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.chat.markers import END_THINK, THINK, Markers
from moesaic.router.chat.parser import Parser
from moesaic.router.grammar.rules import either
from moesaic.router.text.stop_strings import start_of_partial

_LONG_SPACE = 256


class CallReader:
    """Reads the calls at the end of one answer. This base class is for answers that cannot have any."""

    openers: Sequence[str] = ()  # the markers that end the text and start the calls
    count = 0  # of the calls that have begun

    @property
    def is_in_call(self) -> bool:
        return False

    def starts_with_call(self, text: str) -> bool | None:
        """Whether the answer starts with a call that has no opener, or None if `text` is too short to tell."""
        return False

    def push(self, piece: str, reply: GenerateReply) -> None:
        """Read the next piece of what follows the opener."""


class SectionedFormat(ChatFormat):
    """A format whose answers have up to three sections, in this order: thoughts between two markers, text, and calls.

    A subclass that has tools defines how calls are written, in `call_rules` and `new_call_reader`.
    """

    thought_tags: ClassVar[tuple[str, str]] = (THINK, END_THINK)

    def __init__(self, template: str, added_ids: Mapping[str, int]) -> None:
        super().__init__(template, added_ids)
        self._has_thoughts = any(marker in template for marker in self.thought_tags)

    def call_rules(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> list[str]:
        """The ways to write what follows the thoughts, in an answer that ends with calls."""
        return []

    def new_call_reader(self, style: AnswerStyle) -> CallReader:
        return CallReader()

    def opening(self, prompt: str) -> Opening:
        start_marker, end_marker = self.thought_tags
        ending = prompt[-64:].rstrip()
        if not self._has_thoughts or ending.endswith(end_marker):
            return Opening.TEXT
        return Opening.THINKING if ending.endswith(start_marker) else Opening.MAY_THINK

    def thought_markers(self, opening: Opening) -> tuple[str, str] | None:
        if opening is Opening.TEXT:
            return None
        start_marker, end_marker = self.thought_tags
        return "" if opening is Opening.THINKING else start_marker, end_marker

    def answer_rule(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> str:
        bodies = [allowed.text_rule] if allowed.text_rule else []
        if allowed.tools:
            bodies += self.call_rules(builder, allowed)
        return f"{self._thoughts_rule(builder, allowed.opening)} {either(bodies)}"

    def new_parser(self, style: AnswerStyle) -> Parser | None:
        if style.opening is Opening.TEXT and not style.tool_names:
            return None
        calls = self.new_call_reader(style) if style.tool_names else CallReader()
        return _Parser(self.markers, self.thought_tags, calls, style)

    def _thoughts_rule(self, builder: GrammarBuilder, opening: Opening) -> str:
        if opening is Opening.TEXT:
            return ""
        start_marker, end_marker = self.thought_tags
        rest = f"{builder.text_until(end_marker)} /\\n{{0,2}}/"
        return rest if opening is Opening.THINKING else f'("\\n"? {builder.markup(start_marker)} {rest})?'


class _Parser:
    """The `Parser` of a `SectionedFormat`. It drops the white space on both sides of a marker."""

    def __init__(self, markers: Markers, thought_tags: tuple[str, str], calls: CallReader, style: AnswerStyle) -> None:
        self._markers = markers
        self._thoughts_start, self._thoughts_end = map(markers.in_text, thought_tags)
        self._calls = calls
        self._openers = list(map(markers.in_text, calls.openers))
        first_characters = "".join(marker[0] for marker in (self._thoughts_end, *self._openers))
        self._marker_start = re.compile(f"[{re.escape(first_characters)}\ud800-\udfff]")  # or any placeholder
        self._text_is_json = style.text_is_json
        first_states = {
            Opening.TEXT: self._before_text,
            Opening.MAY_THINK: self._before_thoughts,
            Opening.THINKING: self._in_thoughts,
        }
        # A state is a method that reads what it can of `_held`, and returns whether it has moved on to another state.
        self._state: Callable[[GenerateReply, bool], bool] = first_states[style.opening]
        self._held = ""
        self._more_space: list[str] = []  # after a long run of it in `_held`, which is not copied for every piece
        self.is_thinking = False
        self._is_after_marker = style.opening is Opening.THINKING

    @property
    def may_stop(self) -> bool:
        return self._state != self._in_calls

    @property
    def call_count(self) -> int:
        return self._calls.count

    @property
    def is_in_call(self) -> bool:
        return self._calls.is_in_call

    @property
    def held_space(self) -> str:
        if self._state != self._in_text:
            return ""
        return self._held.removesuffix(self._held.lstrip()) + "".join(self._more_space)

    def push(self, piece: str, reply: GenerateReply, last: bool) -> None:
        if len(self._held) > _LONG_SPACE and self._held[-_LONG_SPACE:].isspace():
            self._more_space.append(piece)
            if not last and not piece.strip():
                return
            piece = "".join(self._more_space)
            self._more_space.clear()
        self._held += piece
        self.is_thinking = False
        while self._state(reply, last):
            pass

    def _before_thoughts(self, reply: GenerateReply, last: bool) -> bool:
        start = self._held.lstrip()
        if start.startswith(self._thoughts_start):
            self._state = self._in_thoughts
            self._held = start.removeprefix(self._thoughts_start)
            self._is_after_marker = True
        elif last or not self._thoughts_start.startswith(start):
            self._state = self._before_text
        else:
            return False
        return True

    def _in_thoughts(self, reply: GenerateReply, last: bool) -> bool:
        text, has_ended = self._read_until([self._thoughts_end], last)
        reply.reasoning += text
        self.is_thinking = True
        if has_ended:
            self._state = self._before_text
        return has_ended

    def _before_text(self, reply: GenerateReply, last: bool) -> bool:
        """Hold back the start of the text for as long as it could be a call."""
        is_call = self._calls.starts_with_call(self._held)
        if is_call is None and not last:
            return False
        self._state = self._in_calls if is_call else self._in_text
        return True

    def _in_text(self, reply: GenerateReply, last: bool) -> bool:
        if self._text_is_json:  # it makes up the whole answer, so once it has begun, a marker inside it is only text
            start = self._held.lstrip()
            self._openers = [opener for opener in self._openers if opener.startswith(start[: len(opener)])]
        text, has_ended = self._read_until(self._openers, last)
        reply.text += text
        if has_ended:
            self._state = self._in_calls
        return has_ended

    def _in_calls(self, reply: GenerateReply, last: bool) -> bool:
        self._calls.push(self._held, reply)
        self._held = ""
        return False

    def _read_until(self, markers: Sequence[str], last: bool) -> tuple[str, bool]:
        """Take the text that is known to come before any of the markers, and say whether one of them has come."""
        text = self._held.lstrip() if self._is_after_marker else self._held
        if text and not self._marker_start.search(text):  # as for most tokens
            certain = text.rstrip() if markers and not last else text
            self._held = text[len(certain) :]
            self._is_after_marker = self._is_after_marker and not certain
            return certain, False
        if found := [(text.index(marker), marker) for marker in markers if marker in text]:
            start, marker = min(found)
            self._held = text[start + len(marker) :]
            self._is_after_marker = True
            return self._markers.spell_out(text[:start].rstrip()), True
        certain = text
        if markers and not last:
            certain = text[: min(start_of_partial(text, marker) for marker in markers)].rstrip()
        self._held = text[len(certain) :]
        if certain:
            self._is_after_marker = False
        return self._markers.spell_out(certain), False
