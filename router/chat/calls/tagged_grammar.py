"""The grammar of `TaggedArguments`."""

import functools
import json
from typing import NamedTuple

from moesaic.router.chat.calls.syntax import TaggedArguments
from moesaic.router.chat.grammar_builder import ANY_TEXT, GrammarBuilder
from moesaic.router.grammar.json_grammar import JsonGrammar
from moesaic.router.grammar.json_style import TRACKED_KEYS
from moesaic.router.grammar.parameters import Parameter, Parameters
from moesaic.router.grammar.rules import either
from moesaic.router.grammar.schemas import Schema
from moesaic.router.grammar.unquoted_values import UnquotedValues, Value, ValueKind

_OTHER_KEY = r'/[^<>"\n]{1,256}/'


class _Key(NamedTuple):
    terminal: str
    values: list[Value]
    is_required: bool


class TaggedGrammar:
    """Writes the rules for the arguments of any number of tools into one grammar.

    Named keys come in any order, and once each. As in `JsonStyle.record`, the rules have a parameter with a bit for
    each key that has been written.
    """

    def __init__(self, builder: GrammarBuilder, tags: TaggedArguments, call_end: str) -> None:
        self._builder = builder
        self._rules = builder.rules
        self._tags = tags
        self._call_end = call_end
        self._to_next, self._to_end = tags.value_ends(call_end)
        self._json = JsonGrammar(builder.rules, builder.json.style, trusts_formats=True)
        # The parser ends a string at these, so no string may go on past one. No text can spell those with a token.
        self._ends_in_text = [end for end in (self._to_next, self._to_end) if not builder.split_at_token(end)[1]]
        # A model that tries to end the call while a required argument is missing is stopped at the first character that
        # shows it. Otherwise its tags would become part of the string, and it would write on until its limit.
        starts = (self._to_end[: length + 1] for length in range(len(self._to_end)))
        too_early = next(start for start in starts if not self._to_next.startswith(start))
        self._too_early = too_early if builder.split_at_token(self._to_end)[0].startswith(too_early) else ""

    def rule(self, schema: Schema) -> tuple[str, bool]:
        """A rule for the arguments and the end of the call, and whether it allows no more than the schema does."""
        parameters = Parameters(schema)
        values = UnquotedValues(self._json, schema)

        def key(terminal: str, parameter: Parameter) -> _Key:
            ways = values.rules(parameter, marks_strings=bool(self._tags.after_key_of_string))
            return _Key(terminal, ways, parameter.is_required)

        named = [key(json.dumps(name), parameter) for name, parameter in parameters.named.items()]
        other_key = f"{_OTHER_KEY} & ~{either(one.terminal for one in named)}" if named else _OTHER_KEY
        other = key(self._rules.terminal(other_key), parameters.other)
        usable = sorted((one for one in named if one.values), key=lambda one: not one.is_required)
        has_all_required = all(one.values for one in named if one.is_required)
        is_exact = parameters.is_exact and values.is_exact and has_all_required and len(usable) <= TRACKED_KEYS
        empty_ends = dict.fromkeys([self._call_end, self._tags.no_arguments + self._call_end])
        bodies = [] if any(one.is_required for one in usable) else list(map(self._builder.markup, empty_ends))
        if usable or other.values:
            untracked = [*usable[TRACKED_KEYS:], other] if other.values else usable[TRACKED_KEYS:]
            first = self._arguments(usable[:TRACKED_KEYS], untracked)
            bodies.append(f"{self._builder.markup(self._tags.before_key)} {first}::0")
        return self._rules.rule(" | ".join(bodies)), is_exact

    def _arguments(self, tracked: list[_Key], untracked: list[_Key]) -> str:
        """The name of the rule that starts at a key. Among the keys that have bits, the required ones come first."""
        rules = self._rules
        required = sum(1 for key in tracked if key.is_required)
        may_end = f"is_ones([0:{required}])" if required else "true"
        may_go_on = "true" if untracked else f"not(is_ones([0:{len(tracked)}]))"
        at_key = rules.new_name()

        @functools.cache
        def at_value(value: Value) -> str:
            bodies = [
                f"{self._value(value, self._to_end)} %if {may_end}",
                f"{self._value(value, self._to_next)} {at_key}::_ %if and({may_end}, {may_go_on})",
            ]
            if required:
                bodies.append(f"{self._value(value, self._to_next, self._too_early)} {at_key}::_ %if not({may_end})")
            name = rules.new_name()
            rules.define(f"{name}::_", "\n | ".join(bodies))
            return name

        bodies = [
            f"{self._keys([key.terminal], value)} {at_value(value)}::set_bit({bit}) %if bit_clear({bit})"
            for bit, key in enumerate(tracked)
            for value in key.values
        ]
        # Keys with the same value share a terminal, since the parser takes only so many choices at one position.
        groups: dict[Value, list[str]] = {}
        for key in untracked:
            for value in key.values:
                groups.setdefault(value, []).append(key.terminal)
        bodies += (f"{self._keys(group, value)} {at_value(value)}::_" for value, group in groups.items())
        rules.define(f"{at_key}::_", "\n | ".join(bodies))
        return at_key

    def _keys(self, terminals: list[str], value: Value) -> str:
        """Any of the keys, and all that stands between it and the value."""
        tags = self._tags
        after_key = tags.after_key if value.kind is ValueKind.JSON else tags.after_key_of_string or tags.after_key
        head, rest = self._builder.split_at_token(after_key + tags.padding)
        return f"{self._rules.terminal(f'{either(terminals)} {json.dumps(head)}')} {rest}"

    def _value(self, value: Value, end: str, forbidden: str = "") -> str:
        """The value and its end. Text may not contain what is `forbidden`."""
        if value.kind is ValueKind.JSON:
            return f"{value.rule} {self._builder.markup(self._tags.padding + end)}"
        text = value.rule
        padding = json.dumps(self._tags.padding)
        if self._tags.padding:  # an empty string may have only the padding before it
            text = f'({text} {padding} | {text} & "")'
        excluded = [f"{json.dumps(one)} {ANY_TEXT}" for one in (*self._ends_in_text, forbidden) if one]
        if forbidden:  # it would begin in the text, and go on in the end
            excluded.append(json.dumps(self._tags.after_value))
        if excluded and value.kind is ValueKind.TEXT:
            before = f"({ANY_TEXT} {padding})?" if self._tags.padding else ANY_TEXT
            text = self._rules.terminal(f"{text} & ~({before} {either(excluded)})")
        head, rest = self._builder.split_at_token(end)
        with_head = self._rules.terminal(f"{text} {json.dumps(head)}")
        return f"{with_head} {rest}" if rest else self._rules.rule(with_head, "[lazy]")
