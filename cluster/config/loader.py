"""From a YAML file and --set overrides to a `Config`, with messages that name the key and the fix."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moesaic.cluster.config.schema import Config, Section
from moesaic.cluster.config.yaml_files import parse_yaml, read_yaml
from moesaic.protos.errors import ConfigError
from moesaic.protos.suggestions import did_you_mean


def load_config(path: Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """`overrides` are KEY=VALUE with dotted keys; later ones win, and all win over the file."""
    values = read_yaml(path, "config", _LISTS) if path else {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(f"--set takes KEY=VALUE, such as experts.workers=3, not '{override}'")
        key = key.strip()
        is_yaml = key in _SECTIONS or (key in _LISTS and text.lstrip().startswith("["))
        values |= parse_yaml(text, key, f"--set {key}", _LISTS) if is_yaml else {key: text}

    # A known key without a value keeps its default.
    values = {key: value for key, value in values.items() if value is not None or key not in {*_SECTIONS, *_KEYS}}
    for key in values:
        _check_key(key)
    try:
        return Config.model_validate(nest(values))
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise ConfigError(f"{key} must be {error['ctx']['error']}, not '{error['input']}'") from None


def nest(values: dict[str, Any]) -> dict[str, Any]:
    """From dotted keys to sections."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return nested


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """Every setting, as a dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from config_keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


_KEYS = list(config_keys())
_SECTIONS = {key.rpartition(".")[0] for key in _KEYS} - {""}
_LISTS = {key for key in _KEYS if isinstance(attrgetter(key)(Config()), tuple)}


def _check_key(key: str) -> None:
    if key in _SECTIONS:
        example = next(known for known in _KEYS if known.startswith(f"{key}."))
        raise ConfigError(f"{key} is a section, and takes keys such as {example}, not a value")
    if key not in _KEYS:
        ending = did_you_mean(key, _KEYS) or "; docs/configuration.md lists the keys"
        raise ConfigError(f"unknown config key '{key}'{ending}")
