"""Turning a JSON schema into rules that accept every text that is valid under it, however it is escaped.

llguidance's own grammar for a schema has one order of keys and lacks some escapes, so it changes what a model meant to
write. Here a `JsonStyle` decides order and spacing. What cannot be enforced is left out, which only allows more.
"""

import json
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from moesaic.router.grammar.json_scalars import ScalarRules, exact_number
from moesaic.router.grammar.json_strings import UntranslatableError
from moesaic.router.grammar.json_style import TRACKED_KEYS, JsonProperty, JsonStyle
from moesaic.router.grammar.rules import RuleSet, either
from moesaic.router.grammar.schemas import (
    Schema,
    allowed_types,
    count_range,
    flatten,
    item_schemas,
    listed_values,
    lists_values,
    property_schema,
    required_names,
    schema_of,
    step_budget,
    type_of,
    values_of,
)

Ids: TypeAlias = frozenset[int]

_MAX_DEPTH = 100
_LONG_ENUM = 2048  # past this, an enum's strings have only their two usual spellings, which compile far sooner
_KEYWORDS_WITH_ENUM = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "title", "description", "default"}
_KEYWORDS_WITH_ENUM |= {"examples", "$anchor", "$comment", "deprecated"}


class JsonGrammar:
    """Writes the rules for any number of schemas into one grammar."""

    def __init__(self, rules: RuleSet, style: JsonStyle, trusts_formats: bool = False) -> None:
        self.rules = rules
        self.style = style
        self.scalars = ScalarRules(style.strings, trusts_formats)
        self.any_value = rules.new_name()
        self.any_object = style.mapping([JsonProperty(style.any_key(), self.any_value)], 0, None)
        any_string = style.string(style.strings.of_length())
        kinds = [style.null, '"true"', '"false"', self.scalars.number([], is_integer=False), any_string]
        rules.define(self.any_value, either([*kinds, self.style.array([], self.any_value, 0, None), self.any_object]))

    def object_rule(self, schema: Schema) -> str:
        """A rule for a schema of type object. If no object fits the schema, the rule takes any object."""
        return Translation(self, schema).value([schema]) or self.any_object

    def exact_rule(self, schema: Schema) -> str | None:
        """A rule for a schema that llguidance can enforce, or None if it would allow more than the schema does."""
        self.scalars.is_exact = True
        translation = Translation(self, schema)
        rule = translation.value([schema])
        return rule if translation.is_exact and self.scalars.is_exact else None


class Translation:
    """The translation of one schema into rules.

    Its methods take schemas that all apply to one value, and return None if no value fits them all.
    """

    def __init__(self, grammar: JsonGrammar, root: Schema) -> None:
        self.is_exact = True
        self._rules = grammar.rules
        self._style = grammar.style
        self._scalars = grammar.scalars
        self._any_value = grammar.any_value
        self._any_object = grammar.any_object
        self._root = root
        self._steps_left = step_budget(root)
        self._depth = 0
        self._known: dict[tuple[Ids, Ids], str | None] = {}
        self._unfinished: dict[tuple[Ids, Ids], str | None] = {}  # with a name, once it has referred to itself
        self._known_lists: dict[tuple[Ids, tuple[str, ...]], list[str | None]] = {}
        self._generated_schemas: list[Schema] = []  # schemas are identified by id(), so these must stay alive

    def value(self, schemas: list[Any], decided: Ids = frozenset()) -> str | None:
        """A rule for the value. `decided` has the ids of the `anyOf` and `oneOf` lists already chosen from."""
        if self._steps_left < 0 or self._depth > _MAX_DEPTH:
            self.is_exact = False
            is_object = any(isinstance(schema, dict) and schema.get("type") == "object" for schema in schemas)
            return self._any_object if is_object else self._any_value
        parts, steps, is_exact = flatten(self._root, schemas)
        self._steps_left -= steps
        self.is_exact = self.is_exact and is_exact
        if not parts:
            return None if parts is None else self._any_value
        key = frozenset(map(id, parts)), decided
        if key in self._unfinished:
            self._unfinished[key] = self._unfinished[key] or self._rules.new_name()
            return self._unfinished[key]
        if key not in self._known:
            self._unfinished[key] = None
            self._depth += 1
            options = [option for option in self._options(parts, decided) if option]
            self._depth -= 1
            self._known[key] = rule = self._rules.choice(options) if options else None
            if name := self._unfinished.pop(key):
                self._rules.define(name, rule or self._any_value)
                self.is_exact = self.is_exact and bool(rule)
        return self._known[key]

    def _options(self, parts: list[Schema], decided: Ids) -> list[str | None]:
        for options in [*values_of(parts, "anyOf", list), *values_of(parts, "oneOf", list)]:
            if options and id(options) not in decided:
                return [self.value([*parts, option], decided | {id(options)}) for option in options]
        types = allowed_types(parts)
        if any(lists_values(part) for part in parts):
            return self._listed(parts, types)
        return [self._typed(name, parts) for name in types if name != "integer" or "number" not in types]

    def _typed(self, name: str, parts: list[Schema]) -> str | None:
        match name:
            case "null":
                return self._style.null
            case "boolean":
                return '"true" | "false"'
            case "string":
                terminal = self._scalars.string(parts)
                return terminal and self._style.string(terminal)
            case "array":
                return self._array(parts)
            case "object":
                return self._object(parts)
        return self._scalars.number(parts, is_integer=name == "integer")

    def _listed(self, parts: list[Schema], types: list[str]) -> list[str | None]:
        """The rules for an `enum` or a `const`. They are cached, since many properties may refer to one enum."""
        parts = [part for part in parts if lists_values(part) or not part.keys() <= _KEYWORDS_WITH_ENUM]
        key = frozenset(map(id, parts)), tuple(types)
        if key not in self._known_lists:
            self._steps_left -= sum(map(len, values_of(parts, "enum", list)))
            self.is_exact = self.is_exact and all(part.keys() <= _KEYWORDS_WITH_ENUM for part in parts)
            self._known_lists[key] = self._literals([one for one in listed_values(parts) if type_of(one) in types])
        return self._known_lists[key]

    def _literals(self, values: list[Any]) -> list[str | None]:
        rules: list[str | None] = []
        terminals: list[str] = []
        strings: list[str | None] = []
        for value in values:
            if isinstance(value, list | dict):
                self._generated_schemas.append(schema_of(value))
                rules.append(self.value([self._generated_schemas[-1]]))
            elif isinstance(value, str) and len(values) > _LONG_ENUM and value.isprintable():
                strings += self._style.strings.usual_spellings(value)
            elif isinstance(value, str):
                strings.append(self._text(value, self._style.strings.exact))
            elif value is None:
                terminals.append(self._style.null)
            elif isinstance(value, bool):
                terminals.append(f'"{json.dumps(value)}"')
            elif isinstance(value, int) or math.isfinite(value):
                terminals.append(exact_number(value))
        if any(strings):
            rules.append(self._style.string(self._rules.terminal(either(filter(None, strings)))))
        if terminals:
            rules.append(self._rules.terminal(either(terminals)))
        return rules

    def _text(self, text: str, spell: Callable[[str], str]) -> str | None:
        self._steps_left -= len(text) // 8
        try:
            return spell(text)
        except UntranslatableError:
            return None

    def _array(self, parts: list[Schema]) -> str | None:
        least, most = count_range(parts, "Items")
        schemas = list(map(item_schemas, parts))
        first: list[str] = []
        for index in range(max(len(head) for head, _ in schemas)):
            item = self.value([head[index] if index < len(head) else rest for head, rest in schemas])
            if not item:
                other = None
                break
            first.append(item)
        else:
            other = self.value([rest for _, rest in schemas])
        if (most is not None and least > most) or (not other and least > len(first)):
            return None
        return self._style.array(first, other, least, most)

    def _object(self, parts: list[Schema]) -> str | None:
        required = dict.fromkeys(required_names(parts))
        names = dict.fromkeys(name for group in values_of(parts, "properties", dict) for name in group) | required
        named = []
        keys = []
        for name in names:
            if self._steps_left < 0:
                return self.value([{"type": "object"}])
            key = self._text(name, self._style.key)
            value = self.value([property_schema(part, name) for part in parts])
            keys += [self._style.key_spellings(name)] if key else []  # no spelling of it is another key
            if key and value:
                named.append(JsonProperty(key, value, name in required))
            elif name in required:
                return None
        others = self._unnamed(parts, keys)
        least, most = count_range(parts, "Properties")
        if (most is not None and most < max(least, len(required))) or (not others and least > len(named)):
            return None
        if not named or most == 0:
            return self._style.mapping(others, least, most)
        is_counted = least > len(required) or most is not None
        if len(named) > TRACKED_KEYS or (is_counted and (others or not self._style.counts_keys)):
            self.is_exact = False
        return self._style.record(named, others, least, most)

    def _unnamed(self, parts: list[Schema], taken: list[str]) -> list[JsonProperty]:
        """The members that `patternProperties` and `additionalProperties` allow, beside the keys that are `taken`."""
        members = []
        matched = []
        rest = [part.get("additionalProperties", True) for part in parts]
        for patterns in values_of(parts, "patternProperties", dict):
            self.is_exact = False  # a key that several schemas cover is held to only one of them
            for pattern, schema in patterns.items():
                if not (key := self._scalars.key(pattern)):
                    rest = []  # any key could be one that it covers
                    continue
                matched.append(key)
                if value := self.value([schema]):
                    members.append(JsonProperty(self._except(self._style.any_key(key), taken), value))
        if value := self.value(rest):
            members.append(JsonProperty(self._except(self._style.any_key(), [*taken, *matched]), value))
        return members

    def _except(self, key: str, taken: list[str]) -> str:
        return self._rules.terminal(f"{key} & ~{either(taken)}") if taken else key
