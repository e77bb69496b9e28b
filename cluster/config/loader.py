"""Building a `Config` from a YAML file and --set overrides."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moesaic.cluster.config.schema import Config
from moesaic.cluster.config.sections import Section, explain
from moesaic.cluster.config.yaml_files import YamlParser, merge, nest, read_yaml
from moesaic.protos.errors import ConfigError


def load_config(path: Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """Each override is KEY=VALUE with a dotted key. Later ones win over earlier ones, and all win over the file."""
    return _validate(read_yaml(path, "config") if path else {}, overrides)


def parse_config(text: str, source: str, overrides: Sequence[str] = ()) -> Config:
    """As `load_config`, for YAML or JSON that is not in a file."""
    values = YamlParser(source).parse(text) or {}
    if not isinstance(values, dict):
        raise ConfigError(f"{source} must hold 'key: value' lines")
    return _validate(values, overrides)


def _validate(values: dict[str, Any], overrides: Sequence[str]) -> Config:
    for override in overrides:
        values = merge(values, _parse_override(override), overwrite=True)
    try:
        return Config.model_validate(values)
    except ValidationError as errors:
        raise ConfigError(explain(errors, _KEYS, "config key", "docs/configuration.md lists the keys")) from None


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every setting."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from config_keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


_KEYS = list(config_keys())
_SECTIONS = {key.rpartition(".")[0] for key in _KEYS} - {""}
_LISTS = {key for key in _KEYS if isinstance(attrgetter(key)(Config()), tuple)}


def _parse_override(override: str) -> dict[str, Any]:
    """A section or a list in brackets is YAML. Any other value is taken as it is typed, so it needs no quotes."""
    key, equals, text = override.partition("=")
    if not equals:
        raise ConfigError(f"--set takes KEY=VALUE, such as experts.workers=3, not '{override}'")
    key = key.strip()
    is_yaml = key in _SECTIONS or (key in _LISTS and text.lstrip().startswith("["))
    return nest(key, YamlParser(f"--set {key}").parse(text) if is_yaml else text)
