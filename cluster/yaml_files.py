"""YAML as dotted keys, each with its value's own text."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from moesaic.cluster.text_files import is_damaged, read_text
from moesaic.protos.errors import ConfigError

_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_MAX_DEPTH = 8  # an alias can make a mapping contain itself


def read_yaml(path: Path, what: str) -> dict[str, str | None]:
    """A key without a value has None."""
    text = read_text(path, what).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    for number, line in enumerate(text.split("\n"), 1):
        if is_damaged(line):
            raise ConfigError(f"{path}, line {number}: the text is neither UTF-8 nor UTF-16; save it as UTF-8")
    root = _compose(text, str(path))
    if root is None or root.tag == _NULL_TAG:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold 'key: value' lines")
    return dict(_flatten(root, "", str(path)))


def parse_yaml(text: str, key: str, source: str) -> dict[str, str | None]:
    """The same for a text that is the value of `key`."""
    node = _compose(text, source)
    return dict(_flatten(node, key, source)) if node else {}


def _compose(text: str, source: str) -> yaml.Node | None:
    """YAML's nodes, not its values: they keep each scalar's own text, and repeated keys."""
    try:
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "YAML allows no tabs here; use spaces" if "'\\t'" in str(error.problem) else error.problem
        raise ConfigError(f"{source}{place}: {problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source}: {str(error).splitlines()[0]}") from None
    return node


def _flatten(node: yaml.Node, key: str, source: str, depth: int = 0) -> Iterator[tuple[str, str | None]]:
    if isinstance(node, yaml.ScalarNode):
        yield key, None if node.tag == _NULL_TAG else node.value
        return
    if isinstance(node, yaml.SequenceNode) or depth > _MAX_DEPTH:
        raise ConfigError(f"{source}, line {node.start_mark.line + 1}: {key} must be a single value, or a set of keys")
    merged: dict[str, str | None] = {}
    own: dict[str, str | None] = {}
    for name, child in node.value:
        if name.tag == _MERGE_TAG:
            merged.update(_flatten(child, key, source, depth + 1))
            continue
        for full_key, text in _flatten(child, f"{key}.{name.value}" if key else str(name.value), source, depth + 1):
            if full_key in own:
                raise ConfigError(f"{source}, line {name.start_mark.line + 1}: {full_key} is set twice")
            own[full_key] = text
    yield from (merged | own).items()
