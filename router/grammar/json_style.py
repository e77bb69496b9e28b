"""Rules for JSON's arrays and objects, given the rules for what they hold."""

import re
from dataclasses import dataclass

from moesaic.router.grammar.json_strings import (
    USUALLY_ESCAPED,
    RawStringRules,
    StringRules,
    UntranslatableError,
    any_string,
)
from moesaic.router.grammar.rules import RuleSet, either, repeated

# The most white space in a row. Without a bound, a model that is stuck writes nothing else until its limit.
MAX_WHITE_SPACE = 64
TRACKED_KEYS = 64  # the bits in the parameter of one of llguidance's rules
_BARE_KEY = r"[^\s:,{}\[\]][^:\n]{0,255}"


@dataclass(frozen=True)
class JsonProperty:
    """The rules for one key of an object and for its value."""

    key: str  # a terminal
    value: str  # a rule
    is_required: bool = False


class JsonStyle:
    """A way to write JSON that allows any order of keys and any spacing.

    White space is part of the punctuation's terminals, which saves the parser steps.
    """

    counts_keys = True  # whether `record` can bound the number of keys, if all of them are named
    null = '"null"'

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self.strings = StringRules(rules)
        self.gap, after_separator = self._gaps()
        self.comma = rules.terminal(f'{self.gap} "," {after_separator}')
        self.colon = rules.terminal(f'{self.gap} ":" {after_separator}')
        self.open = rules.terminal(f'"{{" {self.gap}')
        self.close = rules.terminal(f'{self.gap} "}}"')
        self._open_array = rules.terminal(f'"[" {self.gap}')
        self._close_array = rules.terminal(f'{self.gap} "]"')

    def _gaps(self) -> tuple[str, str]:
        """The white space that may stand anywhere, and that after a comma or a colon."""
        gap = self._rules.terminal(rf"/[ \t\r\n]{{1,{MAX_WHITE_SPACE}}}/") + "?"
        return gap, gap

    def string(self, terminal: str) -> str:
        """A value, given one of the terminals that `strings` writes."""
        return terminal

    def key(self, name: str) -> str:
        return self.strings.exact(name)

    def key_spellings(self, name: str) -> str:
        """All ways to write the key, also those that `key` does not allow."""
        return StringRules(self._rules).exact(name)

    def any_key(self, matching: str = "") -> str:
        """Any key, or any that matches one of the terminals that `strings` writes."""
        return matching or any_string(self._rules)

    def array(self, first: list[str], other: str | None, least: int, most: int | None) -> str:
        """`first` are the rules of the first items, and `other` that of any further ones."""
        return self._rules.rule(f"{self._open_array} {self._items(first, other, least, most)} {self._close_array}")

    def mapping(self, members: list[JsonProperty], least: int, most: int | None) -> str:
        """An object none of whose keys is named."""
        return self._rules.rule(f"{self.open} {self._items([], self._any_of(members), least, most)} {self.close}")

    def record(self, named: list[JsonProperty], others: list[JsonProperty], least: int, most: int | None) -> str:
        """An object whose named keys come in any order, and once each.

        Its rules have a parameter with a bit for each key that has been written, so they grow only with the number of
        keys. Keys for which no bit is left are like `others`: they may be absent, or come again.
        """
        rules = self._rules
        named = sorted(named, key=lambda member: not member.is_required)
        tracked = named[:TRACKED_KEYS]
        other = self._any_of([*named[TRACKED_KEYS:], *others])
        required = sum(1 for member in tracked if member.is_required)
        may_close = f"is_ones([0:{required}])" if required else "true"
        may_go_on = f"not(is_ones([0:{len(tracked)}]))"
        if not other:  # then the bits count the keys
            may_close = f"and({may_close}, bit_count_ge(_, {least}))"
        choices = [f"bit_clear({bit})" for bit in range(len(tracked))]
        if not other and most is not None and most < len(tracked):
            has_room = f"bit_count_lt([{required}:{len(tracked)}], {most - required})"
            choices[required:] = [f"and({choice}, {has_room})" for choice in choices[required:]]
            may_go_on = f"bit_count_lt(_, {most})"

        next_member = rules.new_name()
        after_member = rules.new_name()
        rules.define(
            f"{next_member}::_",
            "\n | ".join(
                f"{member.key} {self.colon} {member.value} {after_member}::set_bit({bit}) %if {choices[bit]}"
                for bit, member in enumerate(tracked)
            ),
        )
        more = rules.rule(f"({self.comma} {other})*") if other else ""
        rules.define(
            f"{after_member}::_",
            f"{more} {self.close} %if {may_close}\n | {more} {self.comma} {next_member}::_ %if {may_go_on}",
        )
        bodies = [f"{self.open} {next_member}::0"]
        if other:
            bodies.append(f"{self.open} {other} {after_member}::0")
        if not required and not least:
            bodies.append(f"{self.open} {self.close}")
        return rules.rule(" | ".join(bodies))

    def _any_of(self, members: list[JsonProperty]) -> str | None:
        """Keys with the same value share a terminal, since the parser takes only so many choices at one position."""
        keys: dict[str, list[str]] = {}
        for member in members:
            keys.setdefault(member.value, []).append(member.key)
        options = [f"{self._rules.terminal(either(group))} {self.colon} {value}" for value, group in keys.items()]
        return self._rules.rule(" | ".join(options)) if options else None

    def _items(self, first: list[str], other: str | None, least: int, most: int | None) -> str:
        if most == 0 or not (first or other):
            return ""
        first = first[:most] or [other or ""]
        rest = '""'
        if other:
            left = None if most is None else most - len(first)
            rest = repeated(f"{self.comma} {other}", max(least - len(first), 0), left)
        for index in reversed(range(len(first))):
            item = f"{self.comma if index else ''} {first[index]} {rest}"
            rest = self._rules.rule(item if index < least else f"({item})?")
        return rest


class OneLineStyle(JsonStyle):
    """JSON on one line, for a model that has not seen the schema. Keys keep the schema's order, with others last."""

    counts_keys = False

    def __init__(self, rules: RuleSet) -> None:
        super().__init__(rules)
        # A model that does not know which letter is wanted often takes a backslash, if it is offered one.
        self.strings = StringRules(rules, USUALLY_ESCAPED)

    def _gaps(self) -> tuple[str, str]:
        return "", '" "?'

    def record(self, named: list[JsonProperty], others: list[JsonProperty], least: int, most: int | None) -> str:
        rules = self._rules
        other = self._any_of(others)
        after_a_member = rules.rule(f"({self.comma} {other})*") if other else '""'
        from_the_start = rules.rule(f"({other} {after_a_member})?") if other else '""'
        for member in reversed(named):
            written = f"{member.key} {self.colon} {member.value} {after_a_member}"
            if member.is_required:
                from_the_start = rules.rule(written)
                after_a_member = rules.rule(f"{self.comma} {written}")
            else:
                from_the_start = rules.rule(f"{written} | {from_the_start}")
                after_a_member = rules.rule(f"{self.comma} {written} | {after_a_member}")
        return rules.rule(f"{self.open} {from_the_start} {self.close}")


class BareKeyStyle(JsonStyle):
    """Like JSON, but without white space, with no quotes around keys, and with strings between two special tokens."""

    null = '("null" | "None")'

    def __init__(self, rules: RuleSet, quote_token: str) -> None:
        super().__init__(rules)
        self.strings = RawStringRules(rules)
        self._quote_token = quote_token

    def _gaps(self) -> tuple[str, str]:
        return "", ""

    def string(self, terminal: str) -> str:
        return self._rules.rule(f"{self._quote_token} {terminal} {self._quote_token}")

    def key(self, name: str) -> str:
        if not re.fullmatch(_BARE_KEY, name):
            raise UntranslatableError
        return self.strings.exact(name)

    def key_spellings(self, name: str) -> str:
        return self.key(name)

    def any_key(self, matching: str = "") -> str:
        return self._rules.terminal(f"/{_BARE_KEY}/ & {matching}" if matching else f"/{_BARE_KEY}/")
