"""A tool's schema as a list of parameters, for the formats that write each argument between tags of its own."""

from dataclasses import dataclass
from typing import Any

from moesaic.router.grammar.schemas import (
    Schema,
    allowed_types,
    flatten,
    listed_values,
    lists_values,
    property_schema,
    required_names,
    step_budget,
    type_of,
    values_of,
)

_MAX_DEPTH = 32  # of choices within choices
_MAX_OBJECTS = 64  # among which the arguments as a whole may choose
_UNENFORCED = ("patternProperties", "minProperties", "maxProperties", "enum", "const")  # of the arguments as a whole


@dataclass(frozen=True)
class Parameter:
    """What the schema says of one argument."""

    options: list[list[Schema]]  # a value must fit all the schemas of one option
    types: frozenset[str]
    is_required: bool


class Parameters:
    """The parameters of one tool. Where the schema offers a choice of objects, they are those of all the objects."""

    def __init__(self, root: Schema) -> None:
        self.is_exact = True  # whether they allow no more than the schema does
        self._root = root
        self._steps_left = step_budget(root)
        self._known_types: dict[frozenset[int], frozenset[str]] = {}
        objects = [parts for parts in self._options([root]) if "object" in allowed_types(parts)] or [[]]
        if len(objects) > 1 or any(keyword in part for part in objects[0] for keyword in _UNENFORCED):
            self.is_exact = False
        if len(objects) > _MAX_OBJECTS:
            objects = [[{key: root[key] for key in ("properties", "required") if key in root}]]
        self._parts_count = sum(map(len, objects))
        required = list(map(required_names, objects))
        always_required = set.intersection(*map(set, required))
        groups = [*(group for parts in objects for group in values_of(parts, "properties", dict)), *required]
        self.named = {
            name: self._parameter(objects, name, name in always_required)
            for name in dict.fromkeys(name for group in groups for name in group)
        }
        self.other = self._parameter(objects, None, is_required=False)  # it has no types if there can be no other

    def _parameter(self, objects: list[list[Schema]], name: str | None, is_required: bool) -> Parameter:
        options: list[list[Schema]] = []
        # An object that does not name the argument would allow it any type, and so hide the type that another gives it.
        naming = [] if self._steps_left < 0 else [parts for parts in objects if _names(parts, name)]
        self._steps_left -= self._parts_count // 8
        for parts in naming or objects:
            if self._steps_left < 0:
                self.is_exact = False
                options = [[]]
                break
            options += self._options([property_schema(part, name) for part in parts])
        types = frozenset[str]().union(*map(self._types, options))
        if is_required and not types:  # no call could be written
            self.is_exact = False
            return Parameter([[]], self._types([]), is_required)
        return Parameter(options, types, is_required)

    def _types(self, parts: list[Schema]) -> frozenset[str]:
        """They are cached, since many parameters may refer to one long enum."""
        key = frozenset(id(part) for part in parts if "type" in part or lists_values(part))
        if key not in self._known_types:
            types = frozenset(allowed_types(parts))
            if any(map(lists_values, parts)):
                self._steps_left -= sum(map(len, values_of(parts, "enum", list)))
                types &= set(map(type_of, listed_values(parts)))
            self._known_types[key] = types
        return self._known_types[key]

    def _options(self, schemas: list[Any], decided: frozenset[int] = frozenset()) -> list[list[Schema]]:
        """The schemas with all that `$ref` and `allOf` add, once for each way to choose from `anyOf` and `oneOf`."""
        found, steps, is_exact = flatten(self._root, schemas)
        self.is_exact = self.is_exact and is_exact
        self._steps_left -= steps
        if found is None:
            return []
        for choices in [*values_of(found, "anyOf", list), *values_of(found, "oneOf", list)]:
            if choices and id(choices) not in decided:
                options = []
                for choice in choices:
                    if self._steps_left < 0 or len(decided) > _MAX_DEPTH:
                        self.is_exact = False
                        return [[]]
                    options += self._options([*found, choice], decided | {id(choices)})
                return options
        return [found]


def _names(parts: list[Schema], name: str | None) -> bool:
    return any(name in group for group in values_of(parts, "properties", dict))
