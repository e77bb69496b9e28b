"""Terminals for strings. In JSON, each character may be written as itself or as any of its escapes."""

import functools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any, TypeAlias

from moesaic.router.grammar.rules import RuleSet, digits_between, either, repeated

Ranges: TypeAlias = tuple[tuple[int, int], ...]  # of code points, with both ends included

_LAST = 0x10FFFF
_EVERY: Ranges = ((0, _LAST),)
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, _LAST))
_ONE_ESCAPE: Ranges = ((0, 0xD7FF), (0xE000, 0xFFFF))
_TWO_ESCAPES: Ranges = ((0x10000, _LAST),)
_SHORT_ESCAPES = dict(zip(map(ord, '"\\/\b\f\n\r\t'), '"\\/bfnrt', strict=True))
# Those that JSON must escape, and those that some encoder does. No encoder escapes a letter or a digit of ASCII.
USUALLY_ESCAPED: Ranges = ((0, 0x1F), *((ord(c), ord(c)) for c in "\"&'+/<=>\\`"), (0x7F, _LAST))
_QUOTE = r'"\""'

# As in JavaScript, whose regular expressions JSON Schema uses.
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((0x30, 0x39),),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": (
        (9, 13),
        (0x2000, 0x200A),
        *((ord(c), ord(c)) for c in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
    ),
}


class UntranslatableError(Exception):
    """A pattern is malformed, or uses more than characters, groups, choices, repeats and anchors at its ends."""


def any_string(rules: RuleSet, least: int = 0, most: int | None = None) -> str:
    return rules.terminal(f"{_QUOTE} {repeated(rules.terminal(_spellings(_EVERY, _EVERY)), least, most)} {_QUOTE}")


class StringRules:
    """Writes the terminals for the strings that a key, an enum or a pattern allows."""

    is_json = True
    _quote = _QUOTE

    def __init__(self, rules: RuleSet, escapable: Ranges = _EVERY) -> None:
        """Only the characters in `escapable` may be written as escapes."""
        self.rules = rules
        self._escapable = escapable

    def scratch(self) -> "StringRules":
        return type(self)(self.rules.scratch(), self._escapable)

    def of_length(self, least: int = 0, most: int | None = None) -> str:
        return any_string(self.rules, least, most)

    def usual_spellings(self, text: str) -> list[str]:
        """Literals for a printable text, which compile far sooner than `exact` does."""
        spellings = (json.dumps(text, ensure_ascii=is_escaped) for is_escaped in (False, True))
        return [json.dumps(spelling, ensure_ascii=False) for spelling in spellings]

    def exact(self, text: str) -> str:
        letters = (self._character(((ord(letter), ord(letter)),)) for letter in text)
        return self.rules.terminal(" ".join([_QUOTE, *letters, _QUOTE]))

    def matching(self, pattern: str) -> str:
        """The strings in which `pattern` is found."""
        try:
            with warnings.catch_warnings(action="error"):  # Python warns of what it would misread, such as [[:alpha:]]
                parsed = _parser.parse(pattern)
            if parsed.state.flags != re.UNICODE:
                raise UntranslatableError
            return self.rules.terminal(f"{self._quote} {self._sequence(list(parsed), True, True)} {self._quote}")
        except (re.error, Warning, ValueError, OverflowError, RecursionError):
            raise UntranslatableError from None

    def _sequence(self, nodes: list[Any], open_start: bool, open_end: bool) -> str:
        """Any text may stand at an end that is open, unless an anchor closes it."""
        if open_start and nodes[:1] == [(_parser.AT, _parser.AT_BEGINNING)]:
            return self._sequence(nodes[1:], False, open_end)
        if open_end and nodes[-1:] == [(_parser.AT, _parser.AT_END)]:
            return self._sequence(nodes[:-1], open_start, False)
        if not nodes:
            return f"{self._character(_EVERY)}*" if open_start or open_end else '""'
        last = len(nodes) - 1
        return " ".join(
            self._node(node, open_start and index == 0, open_end and index == last) for index, node in enumerate(nodes)
        )

    def _node(self, node: Any, open_start: bool, open_end: bool) -> str:
        match node[0].name, node[1]:
            case "BRANCH", (_, options):
                return either(self._sequence(list(option), open_start, open_end) for option in options)
            case "SUBPATTERN", (_, 0, 0, inner):  # with no flags of its own
                return self._sequence(list(inner), open_start, open_end)
            case "MAX_REPEAT" | "MIN_REPEAT", (least, most, inner):
                item = self._sequence(list(inner), False, False)
                body = repeated(item, least, None if most == _parser.MAXREPEAT else most)
            case _:
                body = self._character(_ranges(node))
        anything = f"{self._character(_EVERY)}*"
        return f"{anything if open_start else ''} {body} {anything if open_end else ''}".strip()

    def _character(self, ranges: Ranges) -> str:
        return self.rules.terminal(_spellings(ranges, self._escapable))


class RawStringRules(StringRules):
    """Writes the terminals for strings that have neither quotes nor escapes."""

    is_json = False
    _quote = ""

    def of_length(self, least: int = 0, most: int | None = None) -> str:
        return self.rules.terminal(repeated(self._character(_EVERY), least, most))

    def usual_spellings(self, text: str) -> list[str]:
        return [json.dumps(text, ensure_ascii=False)]

    def exact(self, text: str) -> str:
        if re.search("[\ud800-\udfff]", text):
            raise UntranslatableError
        return self.rules.terminal(json.dumps(text))

    def _character(self, ranges: Ranges) -> str:
        characters = _overlap(ranges, _ONE_ESCAPE + _TWO_ESCAPES)
        if not characters:
            raise UntranslatableError
        members = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in characters)
        return self.rules.terminal(f"/[{members}]/")


def _ranges(node: Any) -> Ranges:
    match node[0].name, node[1]:
        case "LITERAL", point:
            return ((point, point),)
        case "NOT_LITERAL", point:
            return _all_but([(point, point)])
        case "RANGE", (low, high):
            return ((low, high),)
        case "ANY", _:
            return _all_but([(ord("\n"), ord("\n"))])
        case "CATEGORY", category:
            ranges = _CATEGORIES[category.name.rpartition("_")[2]]
            return _all_but(ranges) if "_NOT_" in category.name else ranges
        case "IN", members:
            others = _all_but(one for member in members if member[0] != _parser.NEGATE for one in _ranges(member))
            return others if members[0][0] == _parser.NEGATE else _all_but(others)
    raise UntranslatableError


def _all_but(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps = []
    start = 0
    for low, high in [*sorted(ranges), (_LAST + 1, _LAST + 1)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


@functools.lru_cache(maxsize=2048)
def _spellings(ranges: Ranges, escapable: Ranges) -> str:
    """A regular expression for one character out of `ranges`."""
    options = []
    if plain := "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in _overlap(ranges, _UNESCAPED)):
        options.append(f"[{plain}]")
    escaped = tuple(_overlap(ranges, escapable))
    escapes = [
        rf"\x{ord(letter):x}"
        for point, letter in _SHORT_ESCAPES.items()
        if any(low <= point <= high for low, high in escaped)
    ]
    escapes += [_unit(low, high) for low, high in _overlap(escaped, _ONE_ESCAPE)]
    escapes += [pair for low, high in _overlap(escaped, _TWO_ESCAPES) for pair in _surrogate_pairs(low, high)]
    if escapes:
        options.append(rf"\\({'|'.join(escapes)})")
    if not options:
        raise UntranslatableError  # half of a surrogate pair is no character
    return f"/{'|'.join(options)}/"


def _overlap(ranges: Ranges, others: Ranges) -> list[tuple[int, int]]:
    pairs = ((max(low, start), min(high, end)) for low, high in ranges for start, end in others)
    return [(low, high) for low, high in pairs if low <= high]


def _unit(low: int, high: int) -> str:
    return "u" + digits_between(f"{low:04x}", f"{high:04x}", "0123456789abcdef")


def _surrogate_pairs(low: int, high: int) -> Iterator[str]:
    first, start = divmod(low - 0x10000, 0x400)
    last, end = divmod(high - 0x10000, 0x400)
    blocks = [(first, first, start, 0x3FF), (first + 1, last - 1, 0, 0x3FF), (last, last, 0, end)]
    if first == last or (start, end) == (0, 0x3FF):
        blocks = [(first, last, start, end)]
    for lead_low, lead_high, trail_low, trail_high in blocks:
        if lead_low <= lead_high:
            yield rf"{_unit(0xD800 + lead_low, 0xD800 + lead_high)}\\{_unit(0xDC00 + trail_low, 0xDC00 + trail_high)}"
