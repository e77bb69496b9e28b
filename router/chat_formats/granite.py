"""Granite's format.

<|tool_call|>[{"name": ..., "arguments": {...}}, ...]

Granite 3.1 often spells its opener as Hermes does, and leaves it out once a conversation has had a call. Then it may
leave out the list's brackets too.
"""

import re
from collections.abc import Iterable, Mapping

from moesaic.router.chat.format import AnswerStyle
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.chat.json_calls import JsonCallFormat, JsonCallReader
from moesaic.router.chat.markers import Markers
from moesaic.router.chat.sectioned_format import CallReader
from moesaic.router.grammar.rules import either


class GraniteFormat(JsonCallFormat):
    """A format in which the calls are one JSON list, after a marker that the model may leave out."""

    openers = ("<|tool_call|>", "<tool_call>")
    before = ("[",)
    between = (", ",)
    after = ("]",)

    def new_call_reader(self, style: AnswerStyle) -> CallReader:
        return _CallReader(self.markers, self.openers, style)

    def unmarked_call_rules(self, builder: GrammarBuilder, endings: Mapping[str, str], further_calls: str) -> list[str]:
        gap = builder.json.style.gap
        first_calls = []
        for name, ending in endings.items():
            # Once a lazy rule matches, it wins over the free text.
            start = builder.rules.rule(f"/{_unmarked_call([name])}/", "[lazy]")
            first_calls.append(f"{start} {gap} {ending}")
        return [f"{either(first_calls)} {further_calls} ({builder.spaced(self.after)})? {gap}"]


class _CallReader(JsonCallReader):
    """Also recognizes calls that have no opener, at the start of an answer."""

    def __init__(self, markers: Markers, openers: Iterable[str], style: AnswerStyle) -> None:
        super().__init__(markers, openers)
        self._tool_names = () if style.text_is_json else style.tool_names

    def starts_with_call(self, text: str) -> bool | None:
        start = "".join(text.split()).removeprefix("[")
        headers = {f'{{"name":"{name}","arguments":': name for name in self._tool_names}
        if named := [name for header, name in headers.items() if start.startswith(header)]:
            return bool(re.match(_unmarked_call(named), text))
        return None if any(header.startswith(start) for header in headers) else False


def _unmarked_call(names: Iterable[str]) -> str:
    """A regular expression for the start of a call that has no opener. Python and llguidance can both read it."""
    name = "|".join(re.escape(name).replace("/", r"\/") for name in names)
    pieces = ["", r"\[?", r"\{", '"name"', ":", f'"({name})"', ",", '"arguments"', ":"]
    return r"[ \t\r\n]*".join(pieces)
