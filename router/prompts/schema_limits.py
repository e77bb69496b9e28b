"""Limits on a request's schemas and template options, checked before anything renders or compiles them."""

from collections.abc import Iterator
from typing import Any

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.router.grammar.schemas import Schema, required_names, resolve, values_of
from moesaic.router.messages.json_fields import json_object, json_shape

MAX_NESTING = 64
MAX_VALUES = 1 << 16  # of all schemas and the template options together
MAX_SUBSCHEMAS = 1 << 13  # of all schemas together
MAX_REFERENCE_DEPTH = 512
MAX_OPTIONAL_PROPERTIES = 400  # of one object
MAX_PATTERN_LENGTH = 4096

_HOLD_BY_NAME = {"properties", "patternProperties", "dependentSchemas"}
_HOLD_ONE_OR_A_LIST = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames"),
}


def check_schemas(request: GenerateRequest) -> None:
    schemas = [(request.json_schema, "the JSON schema", "response_format")]
    schemas += [(tool.parameters, f"the parameters of the tool '{tool.name}'", "tools") for tool in request.tools]
    values = subschemas = 0
    for text, what, param in [*schemas, (request.template_options, "template_options", "chat_template_kwargs")]:
        if text:
            shape = json_shape(text.encode())
            values += shape.values
            _check(shape.depth, MAX_NESTING, f"levels of nesting in {what}", param)
            _check(values, MAX_VALUES, "JSON values in the schemas and template options", param)
    for text, what, param in schemas:
        for schema, depth in _subschemas(json_object(text, what, param)) if text else ():
            subschemas += 1
            _check(subschemas, MAX_SUBSCHEMAS, "subschemas in all schemas together", param)
            _check(depth, MAX_REFERENCE_DEPTH, f"levels in {what}, with each $ref followed", param)
            optional = _count_optional(schema)
            _check(optional, MAX_OPTIONAL_PROPERTIES, f"optional properties in one object of {what}", param)
            _check(_longest_pattern(schema), MAX_PATTERN_LENGTH, f"characters in a pattern of {what}", param)


def _check(count: int, limit: int, unit: str, param: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"there are at least {count:,} {unit}, and the limit is {limit:,}", param)


def _subschemas(root: Schema) -> Iterator[tuple[Schema, int]]:
    """Each subschema with its depth. As in the grammar compiler, a reference is followed only when it is first met."""
    followed: set[str] = set()
    left: list[tuple[Any, int]] = [(root, 1)]
    while left:
        schema, depth = left.pop()
        if not isinstance(schema, dict):
            continue
        yield schema, depth
        inner: list[Any] = []
        for keyword, value in schema.items():
            if keyword in _HOLD_BY_NAME and isinstance(value, dict):
                inner += value.values()
            elif keyword in _HOLD_ONE_OR_A_LIST:
                inner += value if isinstance(value, list) else [value]
            elif keyword == "$ref" and isinstance(value, str) and value not in followed:
                followed.add(value)
                inner.append(resolve(root, value))
        left += ((one, depth + 1) for one in reversed(inner))


def _count_optional(schema: Schema) -> int:
    required = set(required_names([schema]))
    return sum(len(properties.keys() - required) for properties in values_of([schema], "properties", dict))


def _longest_pattern(schema: Schema) -> int:
    by_pattern = [pattern for patterns in values_of([schema], "patternProperties", dict) for pattern in patterns]
    return max(map(len, values_of([schema], "pattern", str) + by_pattern), default=0)
