"""From a YAML file and --set overrides to a `Config`, with messages that name the key and the fix."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from moesaic.cluster.config import Config, Section
from moesaic.protos.errors import ConfigError

_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_MAX_DEPTH = 8  # an alias can make a mapping contain itself


def load_config(path: Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """`overrides` are KEY=VALUE with dotted keys; later ones win, and all win over the file."""
    values = _read_file(path) if path else {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(f"--set takes KEY=VALUE, such as experts.workers=3, not '{override}'")
        key = key.strip()
        values |= dict(_flatten(_compose(text, f"--set {key}"), key, "--set")) if key in _SECTIONS else {key: text}

    nested: dict[str, Any] = {}
    for key, value in values.items():
        _check_key(key)
        *sections, name = key.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise ConfigError(f"{key} must be {error['ctx']['error']}, not '{error['input']}'") from None


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """Every setting, as a dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from config_keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


_KEYS = list(config_keys())
_SECTIONS = {key.rpartition(".")[0] for key in _KEYS} - {""}


def _check_key(key: str) -> None:
    if key in _SECTIONS:
        example = next(known for known in _KEYS if known.startswith(f"{key}."))
        raise ConfigError(f"{key} is a section, and takes keys such as {example}, not a value")
    if key not in _KEYS:
        typed = key.lower().replace("-", "_")

        def likeness(known: str) -> float:  # a key may be misspelt, or stand in the wrong section
            pairs = [(typed, known), (typed.rpartition(".")[2], known.rpartition(".")[2])]
            return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

        raise ConfigError(f"unknown config key '{key}': did you mean '{max(_KEYS, key=likeness)}'?")


def _read_file(path: Path) -> dict[str, str]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    root = _compose(_decode(content, path), str(path))
    if root is not None and root.tag != _NULL_TAG and not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold 'key: value' lines")
    return dict(_flatten(root, "", str(path)))


def _decode(content: bytes, path: Path) -> str:
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: the text is neither UTF-8 nor UTF-16; save it as UTF-8") from None
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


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


def _flatten(node: yaml.Node | None, key: str, source: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """(dotted key, text) for each value under a node. A known key without a value keeps its default."""
    if node is None:
        return
    place = f"{source}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.ScalarNode):
        if node.tag != _NULL_TAG:
            yield key, node.value
        elif key and key not in _SECTIONS:
            _check_key(key)
        return
    if isinstance(node, yaml.SequenceNode) or key in _KEYS or depth > _MAX_DEPTH:
        raise ConfigError(f"{place}: {key} must be {'a set of keys' if key in _SECTIONS else 'a single value'}")
    merged: dict[str, str] = {}
    own: dict[str, str] = {}
    for name, child in node.value:
        if name.tag == _MERGE_TAG:
            merged.update(_flatten(child, key, source, depth + 1))
            continue
        for full_key, text in _flatten(child, f"{key}.{name.value}" if key else str(name.value), source, depth + 1):
            if full_key in own:
                raise ConfigError(f"{source}, line {name.start_mark.line + 1}: {full_key} is set twice")
            own[full_key] = text
    yield from (merged | own).items()
