"""Rules for the value of an argument that stands between tags: a string as it is, and any other value as JSON."""

import enum
from typing import NamedTuple

from moesaic.router.grammar.json_grammar import JsonGrammar, Translation
from moesaic.router.grammar.json_scalars import ScalarRules
from moesaic.router.grammar.json_strings import RawStringRules, UntranslatableError
from moesaic.router.grammar.parameters import Parameter
from moesaic.router.grammar.rules import either
from moesaic.router.grammar.schemas import Schema, allowed_types, listed_values, lists_values, step_budget

_NOT_STRING: Schema = {"type": ["null", "boolean", "number", "array", "object"]}
_STRING_KEYWORDS = {"enum", "const", "minLength", "maxLength", "pattern", "format"}
# Templates print a value that is neither a string nor a container as JSON or as Python does.
_WORDS = {None: ('"null"', '"None"'), True: ('"true"', '"True"'), False: ('"false"', '"False"')}


class ValueKind(enum.Enum):
    """How an argument's value is written."""

    JSON = enum.auto()
    TEXT = enum.auto()
    COUNTED_TEXT = enum.auto()  # with a longest length or a pattern, which llguidance cannot afford to intersect


class Value(NamedTuple):
    """One way to write an argument's value."""

    rule: str  # a terminal, unless it is JSON
    kind: ValueKind


class UnquotedValues:
    """Writes the rules for the values of one tool's arguments."""

    def __init__(self, grammar: JsonGrammar, root: Schema) -> None:
        self._rules = grammar.rules
        self._json_scalars = grammar.scalars
        self._json_scalars.is_exact = True
        self._translation = Translation(grammar, root)
        self._strings = RawStringRules(grammar.rules)
        self._scalars = ScalarRules(self._strings, trusts_formats=True)
        self._any_text = self._strings.of_length()
        self._steps_left = step_budget(root)  # for enums, which many parameters may share
        self._known: dict[frozenset[int], tuple[list[str], list[str]]] = {}

    @property
    def is_exact(self) -> bool:
        """Whether the rules so far allow no more than the schema does."""
        return self._translation.is_exact and self._json_scalars.is_exact and self._scalars.is_exact

    def rules(self, parameter: Parameter, marks_strings: bool) -> list[Value]:
        """The ways to write the value: as text, as JSON, or both.

        Unless the format marks strings as such, the two start at one place, where the lexer takes the longer. So text
        then includes the constants, and there is no rule for JSON if any text will do.
        """
        texts = []
        words = []
        for parts in parameter.options:
            option_texts, option_words = self._texts_and_words(parts)
            texts += option_texts
            words += option_words
        if self._any_text in texts and not marks_strings:
            return [Value(self._any_text, ValueKind.TEXT)]
        values = []
        if parameter.types - {"string"}:
            values = [rule for parts in parameter.options if (rule := self._translation.value([*parts, _NOT_STRING]))]
        if words and not marks_strings:
            (texts if texts else values).append(self._rules.terminal(either(words)))
        is_counted = any("maxLength" in part or "pattern" in part for parts in parameter.options for part in parts)
        kind = ValueKind.COUNTED_TEXT if is_counted else ValueKind.TEXT
        ways = [Value(self._rules.terminal(either(texts)), kind)] if texts else []
        return [*ways, Value(self._rules.choice(values), ValueKind.JSON)] if values else ways

    def _texts_and_words(self, parts: list[Schema]) -> tuple[list[str], list[str]]:
        """The terminals for the strings that fit all the schemas, and those for the constants that do."""
        parts = [part for part in parts if "type" in part or part.keys() & _STRING_KEYWORDS]
        key = frozenset(map(id, parts))
        if key in self._known:
            return self._known[key]
        types = allowed_types(parts)
        constants = [*([None] if "null" in types else []), *([True, False] if "boolean" in types else [])]
        if self._steps_left < 0:
            self._scalars.is_exact = False
            text: str | None = self._any_text
        elif any(map(lists_values, parts)):
            listed = listed_values(parts)
            self._steps_left -= len(listed)
            constants = [constant for constant in constants if any(value is constant for value in listed)]
            text = self._one_of([value for value in listed if isinstance(value, str)])
            if any("pattern" in part for part in parts):
                self._scalars.is_exact = False
        else:
            text = self._scalars.string(parts) if "string" in types else None
        words = [word for constant in constants for word in _WORDS[constant]]
        self._known[key] = [text] if text and "string" in types else [], words
        return self._known[key]

    def _one_of(self, texts: list[str]) -> str | None:
        try:
            return self._rules.terminal(either(map(self._strings.exact, texts))) if texts else None
        except UntranslatableError:
            self._scalars.is_exact = False
            return self._any_text
