"""The grammar and the reader of calls that are written as {"name": ..., "arguments": {...}}."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.format import AllowedAnswer, AnswerStyle
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.chat.json_scanner import JsonScanner
from moesaic.router.chat.markers import Markers
from moesaic.router.chat.parser import extend_call, start_call, usual_call_id
from moesaic.router.chat.sectioned_format import CallReader, SectionedFormat
from moesaic.router.grammar.rules import either

# The grammar allows a call no other form. Llama has another word for the arguments.
_CALL_HEADER = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_XML_ARGUMENTS = ("<arg_key>", "<function=")  # a template that has one of these puts no JSON after its opener


class JsonCallFormat(SectionedFormat):
    """A format in which each call is one JSON object.

    The model writes an opener, `before`, the calls with `between` between each two, and then `after`. Those three are
    lists of pieces, and each piece is a marker or plain text.
    """

    openers: ClassVar[tuple[str, ...]]  # the first is the proper one, which the template mentions
    before: ClassVar[tuple[str, ...]]
    between: ClassVar[tuple[str, ...]]
    after: ClassVar[tuple[str, ...]]

    @classmethod
    def matches(cls, template: str, added_ids: Mapping[str, int]) -> bool:
        return cls.openers[0] in template and not any(tag in template for tag in _XML_ARGUMENTS)

    def calls_as_text(self, calls: Sequence[dict[str, Any]]) -> str | None:
        if "tool_calls" in self.template:
            return None
        objects = "".join(self.between).join(json.dumps(call, ensure_ascii=False) for call in calls)
        return "".join([self.openers[0], *self.before, objects, *self.after])

    def new_call_reader(self, style: AnswerStyle) -> CallReader:
        return JsonCallReader(self.markers, self.openers, style)

    def call_rules(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> list[str]:
        style = builder.json.style
        endings = {tool.name: f"{builder.arguments(tool)} {style.close}" for tool in allowed.tools}
        after_name = f'{style.comma} "\\"arguments\\"" {style.colon}'
        named = either(f"{json.dumps(json.dumps(name))} {after_name} {ending}" for name, ending in endings.items())
        call = builder.rules.rule(f'{style.open} "\\"name\\"" {style.colon} {named}')
        further_calls = f"({builder.spaced(self.between)} {style.gap} {call})*" if allowed.has_parallel_calls else ""
        # White space after a call that looks complete must not commit the model to another call.
        trailing = style.gap if further_calls and self.after[-1] in self.between else ""
        rest = builder.rules.rule(f"{further_calls} {builder.spaced(self.after)} {trailing}")
        calls = f"{builder.spaced(self.before)} {style.gap} {call} {rest}"
        if not allowed.has_free_text:
            return [f"{builder.pieces(self.openers[:1])} {calls}"]
        text_and_opener = either(map(builder.text_until, self.openers))
        return [f"{text_and_opener} {calls}", *self.unmarked_call_rules(builder, endings, further_calls)]

    def unmarked_call_rules(self, builder: GrammarBuilder, endings: Mapping[str, str], further_calls: str) -> list[str]:
        """The ways to write calls without an opener. `endings` has each tool's rule from its arguments onwards."""
        return []


class JsonCallReader(CallReader):
    """Finds the name and the arguments of each call, and skips whatever stands between calls."""

    def __init__(self, markers: Markers, openers: Iterable[str], style: AnswerStyle) -> None:
        self.openers = tuple(openers)
        self._id_seed = style.id_seed
        self._markers = markers
        self._header: str | None = ""  # what has come since the last call's arguments, or None inside arguments
        self._scanner = JsonScanner()

    @property
    def is_in_call(self) -> bool:
        return self._header is None or '"' in self._header

    def push(self, piece: str, reply: GenerateReply) -> None:
        while piece:
            piece = self._read_arguments(piece, reply) if self._header is None else self._read_header(piece, reply)

    def _read_header(self, piece: str, reply: GenerateReply) -> str:
        """Returns the part of `piece` that follows the header."""
        text = f"{self._header}{piece}"
        if not (match := _CALL_HEADER.search(text)):
            self._header = text
            return ""
        start_call(reply, self.count, match[1], usual_call_id(self._id_seed, self.count))
        self.count += 1
        self._header = None
        return text[match.end() :]

    def _read_arguments(self, piece: str, reply: GenerateReply) -> str:
        """Returns the part of `piece` that follows the arguments."""
        end = self._scanner.end_in(piece)
        extend_call(reply, self.count - 1, self._markers.spell_out(piece[:end]))
        if end is None:
            return ""
        self._header = ""
        self._scanner = JsonScanner()
        return piece[end:]


@dataclass(frozen=True)
class UnmarkedCall:
    """The start of a call that has no opener, by which it is told from text at the start of an answer."""

    arguments_key: str = "arguments"
    optional_bracket: str = ""

    def pattern(self, names: Iterable[str]) -> str:
        """A regular expression for a call of one of these tools. Python and llguidance can both read it."""
        name = "|".join(re.escape(name).replace("/", r"\/") for name in names)
        bracket = [f"{re.escape(self.optional_bracket)}?"] if self.optional_bracket else []
        pieces = ["", *bracket, r"\{", '"name"', ":", f'"({name})"', ",", f'"{self.arguments_key}"', ":"]
        return r"[ \t\r\n]*".join(pieces)

    def rule(self, builder: GrammarBuilder, name: str) -> str:
        """A rule for all that comes before the arguments. It is lazy, so once it matches, it wins over free text."""
        return builder.rules.rule(f"/{self.pattern([name])}/", "[lazy]")


class UnmarkedCallReader(JsonCallReader):
    """Also recognizes calls that have no opener, at the start of an answer."""

    def __init__(self, markers: Markers, openers: Iterable[str], style: AnswerStyle, start: UnmarkedCall) -> None:
        super().__init__(markers, openers, style)
        self._tool_names = () if style.text_is_json else style.tool_names
        self._start = start

    def starts_with_call(self, text: str) -> bool | None:
        start = "".join(text.split()).removeprefix(self._start.optional_bracket)
        headers = {f'{{"name":"{name}","{self._start.arguments_key}":': name for name in self._tool_names}
        if named := [name for header, name in headers.items() if start.startswith(header)]:
            return bool(re.match(self._start.pattern(named), text))
        return None if any(header.startswith(start) for header in headers) else False
