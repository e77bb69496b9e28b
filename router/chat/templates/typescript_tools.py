"""Describing tools as TypeScript, which is how Kimi K2.5 saw them in training.

Its template leaves that to Python code in the checkpoint, and shows the tools as JSON if there is no such description.
"""

import json
from collections.abc import Sequence
from typing import Any

_INDENT = "  "
_ROOT = "parameters"  # the name of a schema that refers to itself
_DEFINITIONS = "#/$defs/"
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_TYPE_NAMES = {name: name for name in ("string", "number", "boolean", "null")}
_TYPE_NAMES |= {"integer": "number", "object": "{}", "array": "Array<any>"}


def as_typescript(functions: Sequence[dict[str, Any]]) -> str | None:
    """The description, or None if a schema is malformed or has something that the description cannot express."""
    try:
        declarations = "\n".join(_Declaration(function).text() for function in functions)
    except (AttributeError, LookupError, TypeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{declarations}\n}}\n"


class _Declaration:
    """One function, after the interfaces that its parameters refer to."""

    def __init__(self, function: dict[str, Any]) -> None:
        self._function = function
        self._definitions: dict[str, Any] = {}
        self._refers_to_root = False

    def text(self) -> str:
        parameters = self._function["parameters"]
        argument = self._object(parameters, "")
        interfaces = []
        if self._refers_to_root:
            argument = _ROOT
            fields = [self._field(parameters, name, _INDENT) for name in parameters.get("properties", {})]
            interfaces.append(f"interface {_ROOT} {_braces(fields, '')}\n")
        for name, schema in list(self._definitions.items()):
            interfaces.append(f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}\n")
        comment = _comment(self._function["description"], "")
        return f"{''.join(interfaces)}{comment}type {self._function['name']} = (_: {argument}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        if schema is False:
            return "null"
        if schema is True or schema == {}:
            return "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        kind = schema["type"]
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items") or {}, indent)
        return " | ".join(_TYPE_NAMES[one] for one in (kind if isinstance(kind, list) else [kind]))

    def _reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_root = True
            return _ROOT
        name = target.removeprefix(_DEFINITIONS)
        if name not in self._definitions:
            raise LookupError(target)
        return name

    def _object(self, schema: dict[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner = indent + _INDENT
        required = set(schema.get("required", ()))
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = [self._field(schema, name, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braces(fields, indent)

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + _INDENT
        if notes := _notes(items, inner):
            return f"Array<\n{notes}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _field(self, parent: dict[str, Any], name: str, indent: str) -> str:
        schema = parent["properties"][name]
        notes = _notes(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            shown = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
            notes += f"{indent}// Default: {shown}\n"
        mark = "" if name in parent.get("required", ()) else "?"
        return f"{notes}{indent}{name}{mark}: {self._type(schema, indent)}"


def _braces(fields: Sequence[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    """The comments above a value: its description, and its limits if it has one plain type."""
    if not isinstance(schema, dict):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _LIMITS.get(schema["type"], ()) if is_plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
