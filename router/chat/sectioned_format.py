"""The base of most chat formats."""

from collections.abc import Mapping
from typing import ClassVar

from moesaic.router.chat.format import AllowedAnswer, AnswerStyle, ChatFormat, Opening
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.chat.markers import END_THINK, THINK
from moesaic.router.chat.parser import Parser
from moesaic.router.chat.sectioned_parser import CallReader, SectionedParser
from moesaic.router.grammar.rules import either


class SectionedFormat(ChatFormat):
    """A format whose answers have up to three sections, in this order: thoughts between two markers, text, and calls.

    A subclass that has tools defines how calls are written, in `call_rules` and `new_call_reader`.
    """

    thought_markers: ClassVar[tuple[str, str]] = (THINK, END_THINK)

    def __init__(self, template: str, added_ids: Mapping[str, int]) -> None:
        super().__init__(template, added_ids)
        self._has_thoughts = any(marker in template for marker in self.thought_markers)

    def call_rules(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> list[str]:
        """The ways to write what follows the thoughts, in an answer that ends with calls."""
        return []

    def new_call_reader(self, style: AnswerStyle) -> CallReader:
        return CallReader()

    def opening(self, prompt: str) -> Opening:
        start_marker, end_marker = self.thought_markers
        ending = prompt[-64:].rstrip()
        if not self._has_thoughts or ending.endswith(end_marker):
            return Opening.TEXT
        return Opening.THINKING if ending.endswith(start_marker) else Opening.MAY_THINK

    def answer_rule(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> str:
        bodies = [allowed.text_rule] if allowed.text_rule else []
        if allowed.tools:
            bodies += self.call_rules(builder, allowed)
        return f"{self._thoughts_rule(builder, allowed.opening)} {either(bodies)}"

    def new_parser(self, style: AnswerStyle) -> Parser | None:
        if style.opening is Opening.TEXT and not style.tool_names:
            return None
        calls = self.new_call_reader(style) if style.tool_names else CallReader()
        return SectionedParser(self.markers, self.thought_markers, calls, style)

    def _thoughts_rule(self, builder: GrammarBuilder, opening: Opening) -> str:
        if opening is Opening.TEXT:
            return ""
        start_marker, end_marker = self.thought_markers
        rest = f"{builder.text_until(end_marker)} /\\n{{0,2}}/"
        return rest if opening is Opening.THINKING else f'("\\n"? {builder.pieces([start_marker])} {rest})?'
