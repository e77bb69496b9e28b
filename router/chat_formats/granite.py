"""Granite's format.

<|tool_call|>[{"name": ..., "arguments": {...}}, ...]

Granite 3.1 often spells its opener as Hermes does, and leaves it out once a conversation has had a call. Then it may
leave out the list's brackets too.
"""

from collections.abc import Mapping

from moesaic.router.chat.format import AnswerStyle
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.chat.json_calls import JsonCallFormat, UnmarkedCall, UnmarkedCallReader
from moesaic.router.chat.sectioned_format import CallReader
from moesaic.router.grammar.rules import either

_UNMARKED = UnmarkedCall(optional_bracket="[")


class GraniteFormat(JsonCallFormat):
    """A format in which the calls are one JSON list, after a marker that the model may leave out."""

    openers = ("<|tool_call|>", "<tool_call>")
    before = ("[",)
    between = (", ",)
    after = ("]",)

    def new_call_reader(self, style: AnswerStyle) -> CallReader:
        return UnmarkedCallReader(self.markers, self.openers, style, _UNMARKED)

    def unmarked_call_rules(self, builder: GrammarBuilder, endings: Mapping[str, str], further_calls: str) -> list[str]:
        gap = builder.json.style.gap
        first_calls = [f"{_UNMARKED.rule(builder, name)} {gap} {ending}" for name, ending in endings.items()]
        return [f"{either(first_calls)} {further_calls} ({builder.spaced(self.after)})? {gap}"]
