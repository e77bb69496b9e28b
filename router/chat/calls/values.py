"""Turning one argument's text into JSON while it streams."""

import json
from collections.abc import Collection

from moesaic.router.grammar.schemas import type_of

# A template that prints a value without `tojson` gives Python's words, and its model has learnt those.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_LONGEST_SCALAR = 64  # where a string is allowed too
_CONTAINERS = {"{": "object", "[": "array"}


def escaped(text: str) -> str:
    """The text as part of a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


class TextValue:
    """A value without quotes. It is a string, unless it reads as JSON of another type that the schema allows."""

    def __init__(self, types: Collection[str]) -> None:
        self._other_types = set(types) - {"string"}
        self._may_be_string = "string" in types
        self._held: list[str] | None = []  # None once the value is known to be a string
        self._length = 0

    def push(self, text: str) -> str:
        """The JSON that is certain after this piece."""
        if self._held is None or not text:
            return escaped(text)
        self._held.append(text)
        self._length += len(text)
        if not self._may_be_string or _CONTAINERS.get(self._held[0][0]) in self._other_types:
            return ""
        if self._other_types and self._length <= _LONGEST_SCALAR:
            return ""
        start = "".join(self._held)
        self._held = None
        return f'"{escaped(start)}'

    def end(self) -> str:
        """The rest of the JSON."""
        if self._held is None:
            return '"'
        text = "".join(self._held)
        as_json = PYTHON_WORDS.get(text, text)
        return as_json if self._is_of_other_type(as_json) else f'"{escaped(text)}"'

    def _is_of_other_type(self, text: str) -> bool:
        if text != text.strip():  # the spaces would be lost
            return False
        try:
            kind = type_of(json.loads(text, parse_constant=int))  # which refuses NaN and Infinity, as JSON does
        except (ValueError, RecursionError):
            return False
        return kind != "string" and (kind in self._other_types or not self._may_be_string)
