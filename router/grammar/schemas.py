"""Reading JSON schemas as clients write them. A keyword whose value is malformed counts as absent."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_TYPE_OF = dict(zip((type(None), bool, int, float, str, list, dict), _TYPES, strict=True))
_LARGEST_COUNT = 1 << 30  # no answer is this long, and llguidance counts in 32 bits
_STEPS_PER_CHARACTER = 2


def step_budget(root: Schema) -> int:
    """How much work to spend on a schema. Combining schemas can be exponential, so past this, any value is allowed."""
    return _STEPS_PER_CHARACTER * len(json.dumps(root))


def values_of(parts: Iterable[Schema], keyword: str, *kinds: type) -> list[Any]:
    """The keyword's value in each schema where it has one of these types."""
    return [part[keyword] for part in parts if type(part.get(keyword)) in kinds]


def required_names(parts: Iterable[Schema]) -> list[str]:
    return [name for names in values_of(parts, "required", list) for name in names if isinstance(name, str)]


def count_range(parts: list[Schema], what: str) -> tuple[int, int | None]:
    """The tightest bounds on a `Length`, or on a number of `Items` or `Properties`."""
    least, most = (
        [int(count) for count in values_of(parts, end + what, int, float) if 0 <= count < _LARGEST_COUNT]
        for end in ("min", "max")
    )
    return max(least, default=0), min(most, default=None)


def allowed_types(parts: list[Schema]) -> list[str]:
    """The JSON types that all the schemas allow. Where `number` is among them, so is `integer`."""
    allowed = list(_TYPES)
    for given in values_of(parts, "type", str, list):
        names = [given] if isinstance(given, str) else given
        if names and all(name in _TYPES for name in names):
            allowed = [name for name in allowed if name in names or (name == "integer" and "number" in names)]
    return allowed


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF[type(value)]


def lists_values(part: Schema) -> bool:
    return "const" in part or isinstance(part.get("enum"), list)


def listed_values(parts: list[Schema]) -> list[Any]:
    """The values that every `enum` and `const` allows, within the bounds beside them. There must be such a list."""
    lists = [*values_of(parts, "enum", list), *([part["const"]] for part in parts if "const" in part)]
    others = [set(map(_comparable, values)) for values in lists[1:]]
    shortest, longest = count_range(parts, "Length")
    low = max(values_of(parts, "minimum", int, float), default=-math.inf)
    high = min(values_of(parts, "maximum", int, float), default=math.inf)

    def is_within_bounds(value: Any) -> bool:
        if isinstance(value, str):
            return shortest <= len(value) and (longest is None or len(value) <= longest)
        return type(value) not in (int, float) or low <= value <= high

    return [one for one in lists[0] if is_within_bounds(one) and all(_comparable(one) in other for other in others)]


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _comparable(inner)) for key, inner in value.items())
    return type_of(value), tuple(map(_comparable, value)) if isinstance(value, list) else value


def schema_of(value: list[Any] | dict[str, Any]) -> Schema:
    """The schema that only this array or object fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": inner} for key, inner in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def item_schemas(part: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the others."""
    if isinstance(part.get("items"), list):  # as drafts before 2020 say it
        return part["items"], part.get("additionalItems", True)
    first = part.get("prefixItems")
    return first if isinstance(first, list) else [], part.get("items", True)


def patterns_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from values_of([value], "pattern", str)
        for patterns in values_of([value], "patternProperties", dict):
            yield from patterns
        for keyword, inner in value.items():
            if keyword in ("properties", "$defs", "definitions") and isinstance(inner, dict):
                yield from patterns_in(list(inner.values()))
            elif keyword not in ("const", "enum", "default", "examples"):  # which hold data
                yield from patterns_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from patterns_in(inner)


class Flattened(NamedTuple):
    """The result of `flatten`."""

    parts: list[Schema] | None  # None if one of the schemas allows nothing
    steps: int  # how much work it was
    is_exact: bool  # whether every reference was followed to what it means


def flatten(root: Schema, schemas: list[Any]) -> Flattened:
    """The schemas, with all that their `$ref` and `allOf` add."""
    parts: dict[int, Schema] = {}
    left = schemas[::-1]
    steps = 0
    is_exact = True
    while left:
        steps += 1
        schema = left.pop()
        if schema is False:
            return Flattened(None, steps, is_exact)
        if not isinstance(schema, dict) or not schema or id(schema) in parts:
            continue
        parts[id(schema)] = schema
        for others in values_of([schema], "allOf", list):
            left += others
        for reference in values_of([schema], "$ref", str):
            target = resolve(root, reference)
            left.append(target)
            is_exact = is_exact and target is not None
        if "$id" in schema and schema is not root:  # it changes what references mean
            is_exact = False
    return Flattened(list(parts.values()), steps, is_exact)


def resolve(root: Schema, reference: str) -> Any:
    """What a reference such as #/$defs/point names. None unless it is a path in `root` or a definition's anchor."""
    address, _, fragment = reference.partition("#")
    anchor, *steps = unquote(fragment).split("/")
    target: Any = root if address in ("", root.get("$id")) else None
    if anchor and target:
        groups = [*values_of([root], "$defs", dict), *values_of([root], "definitions", dict)]
        definitions = (one for group in groups for one in group.values() if isinstance(one, dict))
        target = next((one for one in definitions if one.get("$anchor") == anchor), None)
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def property_schema(part: Schema, name: str | None) -> Any:
    properties = part.get("properties")
    if isinstance(properties, dict) and name in properties:
        return properties[name]
    return True if part.get("patternProperties") else part.get("additionalProperties", True)
