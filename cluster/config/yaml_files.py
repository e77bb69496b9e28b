"""Loading YAML as nested dictionaries, lists and strings.

YAML would guess each value's type, and read `010` as 8, `1:30` as 90 and `no` as false, even in a model's name or an
API key. So every value stays a string here, or None if it is empty, and the schema gives it its type.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from moesaic.cluster.user_io.text_files import read_text
from moesaic.protos.errors import ConfigError

_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"  # the key `<<`, which copies in the keys of other mappings
_MAX_DEPTH = 16  # an alias can make a mapping contain itself

# Turns one key and its value into the dictionary that they stand for.
EntryReader = Callable[[str, Any], dict[str, Any]]


class _RepeatedKeyError(ConfigError):
    """One key was given two values that cannot be merged."""


def nest(dotted_key: str, value: Any) -> dict[str, Any]:
    """Turn the key `a.b` and a value into `{"a": {"b": value}}`."""
    section, dot, rest = dotted_key.partition(".")
    return {section: nest(rest, value) if dot else value}


def merge(old: dict[str, Any], new: dict[str, Any], *, overwrite: bool, prefix: str = "") -> dict[str, Any]:
    """Merge two nested dictionaries. If both have a value for a key, the new one wins, or it is an error."""
    merged = old | new
    for key in [key for key in old if key in new]:
        match old[key], new[key]:
            case dict(), dict():
                merged[key] = merge(old[key], new[key], overwrite=overwrite, prefix=f"{prefix}{key}.")
            case (dict() as section, None) | (None, dict() as section):  # an empty section changes nothing
                merged[key] = section
            case (dict(), _) | (_, dict()):
                raise _RepeatedKeyError(f"{prefix}{key} is set twice, as a value and as a section")
            case _ if not overwrite:
                raise _RepeatedKeyError(f"{prefix}{key} is set twice")
    return merged


def read_yaml(path: Path, what: str, *, read_entry: EntryReader = nest, is_secret: bool = False) -> dict[str, Any]:
    text = read_text(path, what).replace("\N{NO-BREAK SPACE}", " ")  # text that is pasted from a web page has these
    values = YamlParser(str(path), read_entry, is_secret).parse(text)
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{path} must hold 'key: value' lines")
    return values or {}


@dataclass(frozen=True)
class YamlParser:
    """A parser for one YAML text. Unlike PyYAML's loaders, it refuses a key that is set twice."""

    source: str  # where the text comes from, for error messages
    read_entry: EntryReader = nest  # by default, `a.b: 1` is short for `a: {b: 1}`
    is_secret: bool = False  # if so, error messages quote none of the text

    def parse(self, text: str) -> Any:
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._error(error.problem_mark, self._explain(error)) from None
        except yaml.YAMLError as error:
            raise self._error(None, str(error).splitlines()[0]) from None
        return self._value_of(root, "", 0) if root else None

    def _value_of(self, node: yaml.Node, prefix: str, depth: int) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL_TAG else node.value
        if depth > _MAX_DEPTH:
            raise self._error(node.start_mark, "this is nested too deeply, or contains itself")
        if isinstance(node, yaml.SequenceNode):
            return [self._value_of(item, prefix, depth + 1) for item in node.value]
        copied: dict[str, Any] = {}
        own: dict[str, Any] = {}
        try:
            for key, child in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise self._error(key.start_mark, "a key must be a single name")
                if key.tag == _MERGE_TAG:
                    value = self._value_of(child, prefix, depth + 1) or {}
                    for mapping in reversed(value) if isinstance(value, list) else [value]:  # the first in a list wins
                        if not isinstance(mapping, dict):
                            raise self._error(key.start_mark, "'<<' takes a section, or a list of sections")
                        copied = merge(copied, mapping, overwrite=True, prefix=prefix)
                elif (value := self._value_of(child, f"{prefix}{key.value}.", depth + 1)) != {}:
                    own = merge(own, self.read_entry(key.value, value), overwrite=False, prefix=prefix)
            return merge(copied, own, overwrite=True, prefix=prefix)
        except _RepeatedKeyError as error:
            problem = "something here is set twice" if self.is_secret else str(error)
            raise self._error(key.start_mark, problem) from None

    def _explain(self, error: yaml.MarkedYAMLError) -> str:
        if error.context == "while scanning an alias":
            return 'YAML needs quotes around a value that begins with a star, as in "*"'
        if "'\\t'" in str(error.problem):
            return "YAML allows no tabs here; use spaces"
        if self.is_secret:
            return "this is not valid YAML; check the indentation, and put quotes around a value that has punctuation"
        return str(error.problem)

    def _error(self, mark: Any, problem: str) -> ConfigError:
        place = f", line {mark.line + 1}" if mark else ""
        return ConfigError(f"{self.source}{place}: {problem}")
