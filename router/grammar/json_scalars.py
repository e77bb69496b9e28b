"""Rules for the strings and numbers that a schema allows."""

import functools
import json
import math
import string
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from moesaic.router.grammar.json_strings import StringRules, UntranslatableError
from moesaic.router.grammar.rules import digits_between, either
from moesaic.router.grammar.schemas import Schema, count_range, values_of

# One line, since a model that is stuck would write nothing but white space until its limit.
_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_INTEGER = "-?(0|[1-9][0-9]*)"
_DECADES = {power: (float(f"1e{power}"), float(f"1e{power + 1}")) for power in range(-323, 308)}  # of a double

_DATE = r"\d{4}-((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|[12]\d))"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# Each lets through all that has the format, and some let through more.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": r"P(\d+[YMWD])*(T(\d+[HMS])+)?",
    "email": r'([^\s@"]+|"[ -~]*")@[^\s@"]+',
    "hostname": r"[A-Za-z0-9][A-Za-z0-9.-]*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"[0-9A-Fa-f]{0,4}:[0-9A-Fa-f:.]{1,44}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-~]*",
    "uuid": r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}


def builtin_json(schema: Schema) -> str:
    """llguidance's own grammar for a schema. It keeps keys in the schema's order."""
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE})}"


class ScalarRules:
    """Writes the rules for strings and numbers. Each method takes schemas that all apply to one value."""

    def __init__(self, strings: StringRules, trusts_formats: bool = False) -> None:
        """With `trusts_formats`, a `format` counts as enforced if it has a pattern here."""
        self.is_exact = True  # whether all that the schemas ask for has been enforced
        self._strings = strings
        self._trusted_formats = _FORMATS.keys() if trusts_formats else set()
        self._rules = strings.rules
        self._string = functools.cache(functools.partial(_string, strings))
        self._is_usable = functools.cache(functools.partial(_is_usable, strings))
        self._compiles: dict[str, bool] = {}

    def string(self, parts: list[Schema]) -> str | None:
        """A rule for the strings that fit, or None if there are none."""
        least, most = count_range(parts, "Length")
        if most is not None and least > most:
            return None
        given = values_of(parts, "pattern", str)
        formats = values_of(parts, "format", str)
        wanted = [*given, *(f"^({_FORMATS[name]})$" for name in formats if name in _FORMATS)]
        patterns = tuple(pattern for pattern in wanted if self._is_usable((pattern,)))
        if set(formats) - self._trusted_formats or len(patterns) < len(wanted):
            self.is_exact = False
        if patterns and self._is_usable(patterns, least, most):
            return self._string(patterns, least, most)
        if patterns:
            self.is_exact = False
            return self._string(patterns[:1])
        # llguidance knows more of their syntax, such as \p{L}, but fewer escapes.
        for pattern in given if self._strings.is_json else ():
            lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
            body = builtin_json({"type": "string", "pattern": pattern} | lengths)
            if not self._rules.scratch().trial_error(body):
                return self._rules.rule(body)
        return self._strings.of_length(least, most)

    def key(self, pattern: str) -> str | None:
        """A terminal for the keys that match, or None if the pattern cannot be enforced."""
        return self._string((pattern,)) if self._is_usable((pattern,)) else None

    def number(self, parts: list[Schema], is_integer: bool) -> str:
        limits = list(filter(None, ({name: part[name] for name in _NUMBER_KEYWORDS if name in part} for part in parts)))
        if limits:
            body = builtin_json({"type": "integer" if is_integer else "number", "allOf": limits})
            if body not in self._compiles:
                self._compiles[body] = _is_plain_range(limits) or not self._rules.scratch().compile_error(body)
            if self._compiles[body]:
                scientific = [] if is_integer or any("multipleOf" in limit for limit in limits) else _scientific(limits)
                return either([self._rules.rule(body), *map(self._rules.terminal, scientific)])
            self.is_exact = False
        return self._rules.terminal(f"/{_INTEGER}/" if is_integer else rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/")


def exact_number(value: float) -> str:
    """A regular expression for the usual ways to write it."""
    whole, _, fraction = (str(value) if isinstance(value, int) else format(Decimal(repr(value)), "f")).partition(".")
    if fraction := fraction.rstrip("0"):
        plain = rf"{whole}\.{fraction}0{{0,8}}"
    else:
        plain = whole if isinstance(value, int) else rf"{whole}(\.0{{1,8}})?"
    return either([f"/{plain}/", json.dumps(repr(value))])


def _string(strings: StringRules, patterns: tuple[str, ...], least: int = 0, most: int | None = None) -> str:
    terminals = [strings.matching(pattern) for pattern in patterns]
    if least or most is not None:
        terminals.append(strings.of_length(least, most))
    return strings.rules.terminal(" & ".join(terminals))


def _is_usable(strings: StringRules, patterns: tuple[str, ...], least: int = 0, most: int | None = None) -> bool:
    scratch = strings.scratch()
    try:
        return not scratch.rules.trial_error(_string(scratch, patterns, least, most))
    except UntranslatableError:
        return False


def _is_plain_range(limits: list[dict[str, Any]]) -> bool:
    """Whether llguidance is sure to compile these limits, which saves the milliseconds of asking it."""
    lows = values_of(limits, "minimum", int)
    highs = values_of(limits, "maximum", int)
    if len(lows) + len(highs) < sum(map(len, limits)) or max(map(abs, lows + highs)) > 1 << 31:
        return False
    return max(lows, default=-math.inf) <= min(highs, default=math.inf)


def _scientific(limits: list[dict[str, Any]]) -> list[str]:
    """Regular expressions for the numbers with an exponent whose first digit and exponent put them within the limits.

    llguidance allows a bounded number no exponent, so without these, 1e-05 would end after the 1.
    """
    low = max(values_of(limits, "minimum", int, float), default=-math.inf)
    high = min(values_of(limits, "maximum", int, float), default=math.inf)
    above = values_of(limits, "exclusiveMinimum", int, float)
    below = values_of(limits, "exclusiveMaximum", int, float)
    if any(limit.get("exclusiveMinimum") is True or limit.get("exclusiveMaximum") is True for limit in limits):
        above = [*above, low]  # as draft 4 says it
        below = [*below, high]
    low = max([low, *(math.nextafter(bound, math.inf) for bound in above)])
    high = min([high, *(math.nextafter(bound, -math.inf) for bound in below)])
    return _scientific_between(low, high)


@functools.lru_cache(maxsize=256)
def _scientific_between(low: float, high: float) -> list[str]:
    forms = [r"/-0\.0+/"] if low <= 0 <= high else []
    for sign, least, most in (("", low, high), ("-", -high, -low)):
        fitting = [power for power, (start, end) in _DECADES.items() if least <= start and end <= most]
        negative = [-power for power in fitting if power < 0]
        others = [power for power in fitting if power >= 0]
        for mark, powers in (("-", negative), (r"\+?", others)):
            if powers:
                forms.append(rf"/{sign}[1-9](\.[0-9]+)?[eE]{mark}{_padded(min(powers), max(powers))}/")
        for power, (start, end) in _DECADES.items():
            if start < least < end or start <= most < end:
                forms += _within_decade(sign, power, least, most)
    return forms


def _within_decade(sign: str, power: int, least: float, most: float) -> Iterator[str]:
    exponent = ("-" if power < 0 else r"\+?") + _padded(abs(power), abs(power))
    for digit in range(1, 10):
        if least <= float(f"{digit}e{power}") <= most:
            fraction = "[0-9]" if float(f"{digit + 1}e{power}") <= most else "0"
            yield rf"/{sign}{digit}(\.{fraction}+)?[eE]{exponent}/"


def _padded(low: int, high: int) -> str:
    """The numerals from `low` to `high` in one to three digits, with leading zeros or without."""
    options = [
        digits_between(f"{low:0{width}}", f"{min(high, 10**width - 1):0{width}}", string.digits)
        for width in (1, 2, 3)
        if low < 10**width
    ]
    return f"({'|'.join(options)})"
