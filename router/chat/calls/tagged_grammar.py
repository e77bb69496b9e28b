"""The grammar of `TaggedArguments`."""

import json
from collections.abc import Sequence

from moesaic.router.chat.calls.syntax import TaggedArguments
from moesaic.router.chat.grammar_builder import ANY_TEXT, GrammarBuilder
from moesaic.router.grammar.json_grammar import JsonGrammar
from moesaic.router.grammar.json_style import TRACKED_KEYS
from moesaic.router.grammar.parameters import Parameter, Parameters
from moesaic.router.grammar.rules import either
from moesaic.router.grammar.schemas import Schema
from moesaic.router.grammar.unquoted_values import UnquotedValues

_OTHER_KEY = r'/[^<>"\n]{1,256}/'
_SOME_TEXT = r"/(.|\n)+/"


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

    def rule(self, schema: Schema) -> tuple[str, bool]:
        """A rule for the arguments and the end of the call, and whether it allows no more than the schema does."""
        parameters = Parameters(schema)
        values = UnquotedValues(self._json, schema)
        named = [(json.dumps(name), parameter) for name, parameter in parameters.named.items() if name]
        other_key = f"{_OTHER_KEY} & ~{either(key for key, _ in named)}" if named else _OTHER_KEY
        named.sort(key=lambda pair: not pair[1].is_required)
        keys = []
        required = 0
        for key, parameter in [*named, (self._rules.terminal(other_key), parameters.other)]:
            if forms := self._forms(parameter, values):
                keys.append((key, forms))
                required += 1 if parameter.is_required else 0
            elif parameter.is_required:
                parameters.is_exact = False
        named_count = len(keys) - 1 if keys and not keys[-1][0].startswith('"') else len(keys)
        is_exact = parameters.is_exact and values.is_exact and named_count <= TRACKED_KEYS
        tracked = min(named_count, TRACKED_KEYS)
        bodies = [] if required else [self._builder.markup(self._call_end)]
        if keys:
            first = self._arguments(keys, tracked, min(required, tracked))
            bodies.append(f"{self._builder.markup(self._tags.before_key)} {first}::0")
        return self._rules.rule(" | ".join(bodies)), is_exact

    def _forms(self, parameter: Parameter, values: UnquotedValues) -> list[tuple[str, str, bool]]:
        """The ways to go on after a key: the markup, the value, and whether that is a terminal for text."""
        tags = self._tags
        text, as_json = values.rules(parameter, marks_strings=bool(tags.after_key_of_string))
        forms = [((tags.after_key_of_string or tags.after_key) + tags.padding, text, True)] if text else []
        return [*forms, (tags.after_key + tags.padding, as_json, False)] if as_json else forms

    def _arguments(self, keys: Sequence[tuple[str, list[tuple[str, str, bool]]]], tracked: int, required: int) -> str:
        """The name of the rule that starts at a key. The first `tracked` keys have bits, the required ones first."""
        rules = self._rules
        may_end = f"is_ones([0:{required}])" if required else "true"
        may_go_on = f"not(is_ones([0:{tracked}]))" if tracked == len(keys) else "true"
        at_key = rules.new_name()
        value_rules: dict[tuple[str, bool], str] = {}

        def at_value(value: str, is_text: bool) -> str:
            if (value, is_text) not in value_rules:
                value_rules[value, is_text] = name = rules.new_name()
                to_end, to_next, to_required = self._text_ends(value) if is_text else self._json_ends(value)
                bodies = [f"{to_end} %if {may_end}", f"{to_next} {at_key}::_ %if and({may_end}, {may_go_on})"]
                if required:
                    bodies.append(f"{to_required} {at_key}::_ %if not({may_end})")
                rules.define(f"{name}::_", "\n | ".join(bodies))
            return value_rules[value, is_text]

        bodies = [
            f"{self._key([key], after)} {at_value(value, is_text)}::set_bit({bit}) %if bit_clear({bit})"
            for bit, (key, forms) in enumerate(keys[:tracked])
            for after, value, is_text in forms
        ]
        # Keys with the same value share a terminal, since the parser takes only so many choices at one position.
        untracked: dict[tuple[str, str, bool], list[str]] = {}
        for key, forms in keys[tracked:]:
            for form in forms:
                untracked.setdefault(form, []).append(key)
        for (after, value, is_text), group in untracked.items():
            bodies.append(f"{self._key(group, after)} {at_value(value, is_text)}::_")
        rules.define(f"{at_key}::_", "\n | ".join(bodies))
        return at_key

    def _key(self, keys: list[str], after: str) -> str:
        head, rest = self._builder.split_at_token(after)
        return f"{self._rules.terminal(f'{either(keys)} {json.dumps(head)}')} {rest}"

    def _json_ends(self, value: str) -> tuple[str, str, str]:
        """The value with what follows it: at the end, before any argument, and before a required one."""
        to_end, to_next = (self._builder.markup(self._tags.padding + end) for end in (self._to_end, self._to_next))
        return f"{value} {to_end}", f"{value} {to_next}", f"{value} {to_next}"

    def _text_ends(self, text: str) -> tuple[str, str, str]:
        """As `_json_ends`, for text.

        A model that tries to end the call while a required argument is missing is stopped at the first character that
        shows it. Otherwise its tags would become part of the string, and it would write on until its limit.
        """
        starts = (self._to_end[: length + 1] for length in range(len(self._to_end)))
        too_early = next(start for start in starts if not self._to_next.startswith(start))
        is_in_text = self._builder.split_at_token(self._to_end)[0].startswith(too_early)
        return (
            self._text_until(text, self._to_end),
            self._text_until(text, self._to_next),
            self._text_until(text, self._to_next, too_early if is_in_text else ""),
        )

    def _text_until(self, text: str, end: str, forbidden: str = "") -> str:
        head, rest = self._builder.split_at_token(end)
        padding = json.dumps(self._tags.padding)
        before_end = f"({ANY_TEXT} {padding})?" if self._tags.padding else ANY_TEXT
        body = f"{text} {padding} {json.dumps(head)}"
        if self._tags.padding:  # an empty string may have only the padding before it
            body = f'({body} | ({text} & "") {json.dumps(head)})'
        # Before a token, the text may not even end with one of those.
        after_end = ANY_TEXT if rest else _SOME_TEXT
        excluded = [f"{before_end} {json.dumps(one)} {after_end}" for one in self._ends_in_text]
        if forbidden:
            excluded.append(f"{before_end} {json.dumps(forbidden)} {ANY_TEXT}")
        return f"{self._rules.terminal(f'({body}) & ~{either(excluded)}' if excluded else body)} {rest}"
