"""YAML as dotted keys, each with its value's own text."""

from collections.abc import Collection, Iterator
from pathlib import Path

import yaml

from moesaic.cluster.user_io.text_files import is_damaged, read_text
from moesaic.protos.errors import ConfigError

_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_MAX_DEPTH = 8  # an alias can make a mapping contain itself


def read_yaml(path: Path, what: str, lists: Collection[str] = ()) -> dict[str, str | None]:
    """A key without a value has None. The keys in `lists` may hold a list, whose items are joined with commas."""
    text = read_text(path, what).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    for number, line in enumerate(text.split("\n"), 1):
        if is_damaged(line):
            raise ConfigError(f"{path}, line {number}: the text is neither UTF-8 nor UTF-16; save it as UTF-8")
    root = _compose(text, str(path))
    if root is None or root.tag == _NULL_TAG:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold 'key: value' lines")
    return dict(_flatten(root, "", str(path), lists))


def parse_yaml(text: str, key: str, source: str, lists: Collection[str] = ()) -> dict[str, str | None]:
    """The same for a text that is the value of `key`."""
    node = _compose(text, source)
    return dict(_flatten(node, key, source, lists)) if node else {}


def _compose(text: str, source: str) -> yaml.Node | None:
    """YAML's nodes, not its values: they keep each scalar's own text, and repeated keys."""
    try:
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "YAML allows no tabs here; use spaces" if "'\\t'" in str(error.problem) else error.problem
        if error.context == "while scanning an alias":
            problem = 'YAML needs quotes around a value that begins with a star, as in "*"'
        raise ConfigError(f"{source}{place}: {problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source}: {str(error).splitlines()[0]}") from None
    return node


def _flatten(
    node: yaml.Node, key: str, source: str, lists: Collection[str], depth: int = 0
) -> Iterator[tuple[str, str | None]]:
    if isinstance(node, yaml.ScalarNode):
        yield key, None if node.tag == _NULL_TAG else node.value
        return
    if isinstance(node, yaml.SequenceNode) and key in lists:
        for item in node.value:
            if not isinstance(item, yaml.ScalarNode):
                raise ConfigError(f"{source}, line {item.start_mark.line + 1}: {key} must be a list of single values")
        yield key, ", ".join(item.value for item in node.value)
        return
    if isinstance(node, yaml.SequenceNode) or depth > _MAX_DEPTH:
        raise ConfigError(f"{source}, line {node.start_mark.line + 1}: {key} must be a single value, or a set of keys")
    merged: dict[str, str | None] = {}
    own: dict[str, str | None] = {}
    for name, child in node.value:
        if name.tag == _MERGE_TAG:
            merged.update(_flatten(child, key, source, lists, depth + 1))
            continue
        child_key = f"{key}.{name.value}" if key else str(name.value)
        for full_key, text in _flatten(child, child_key, source, lists, depth + 1):
            if full_key in own:
                raise ConfigError(f"{source}, line {name.start_mark.line + 1}: {full_key} is set twice")
            own[full_key] = text
    yield from (merged | own).items()
