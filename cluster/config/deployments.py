"""The config of one deployment, which is the cluster's config with that deployment's keys in place."""

from collections.abc import Iterator
from typing import TypeVar

from moesaic.cluster.config.schema import Config, ModelKeys, or_auto
from moesaic.cluster.config.sections import Section
from moesaic.protos.errors import ConfigError

AnySection = TypeVar("AnySection", bound=Section)
_MAX_NAME_LENGTH = 1024


def served_name(config: Config) -> str:
    return or_auto(config.router.model_name, config.model)


def check_name(name: str) -> None:
    if len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        raise ConfigError(f"a model's name must have at most {_MAX_NAME_LENGTH:,} characters, all of them printable")


def overlay(base: AnySection, given: Section) -> AnySection:
    """Return `base` with those values of `given` that were set, and that it has a key for."""
    changes = {}
    for name in given.model_fields_set & type(base).model_fields.keys():
        value = getattr(given, name)
        changes[name] = overlay(getattr(base, name), value) if isinstance(value, Section) else value
    return base.model_copy(update=changes)


def differences(given: Section, base: Section, prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys that were set in `given`, and that have another value in `base`."""
    for name in sorted(given.model_fields_set):
        value, other = getattr(given, name), getattr(base, name)
        if isinstance(value, Section):
            yield from differences(value, other, f"{prefix}{name}.")
        elif value != other:
            yield prefix + name


def model_keys(config: ModelKeys) -> ModelKeys:
    return ModelKeys.model_construct(**{name: getattr(config, name) for name in ModelKeys.model_fields})


def deployment_config(cluster: Config, name: str, given: ModelKeys, base: ModelKeys | None) -> Config:
    """The keys that `given` leaves out are as in `base`, or else have their defaults."""
    check_name(name)
    inherited = model_keys(base or ModelKeys())
    if given.model != inherited.model:  # a revision belongs to one repository
        inherited = inherited.model_copy(update={"revision": "auto"})
    router = cluster.router.model_copy(update={"model_name": name})
    return cluster.model_copy(update=dict(overlay(inherited, given)) | {"router": router, "deployments": ()})


def listed_deployments(config: Config) -> list[tuple[Config, float]]:
    """Each deployment that a cluster starts with, and its share of its name. The top-level one is the first."""
    top_name = served_name(config)
    mains: dict[str, ModelKeys] = {top_name: config}
    names = [or_auto(entry.name, entry.model) for entry in config.deployments]
    for name, entry in zip(names, config.deployments, strict=True):
        if entry.share is None and mains.setdefault(name, entry) is not entry:
            raise ConfigError(f"deployments: '{name}' is served twice, so give all but one of them a share")
    left = dict.fromkeys(mains, 1.0)
    for name, entry in zip(names, config.deployments, strict=True):
        if name not in mains:
            raise ConfigError(f"deployments: one deployment of '{name}' must have no share, and take the rest")
        left[name] -= entry.share or 0
        if round(left[name], 9) <= 0:
            raise ConfigError(f"deployments: the shares of '{name}' must add up to less than 1")
    listed = [(config.model_copy(update={"deployments": ()}), left[top_name])]
    for name, entry in zip(names, config.deployments, strict=True):
        listed.append((deployment_config(config, name, entry, mains[name]), entry.share or left[name]))
    return listed
