"""Writing configs out again: as a file that `serve` takes, or as the settings of an order."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import yaml

from moesaic.cluster.config.deployments import deployment_config, model_keys, served_name
from moesaic.cluster.config.schema import Config, DeploymentConfig, ModelKeys, RouterConfig
from moesaic.cluster.config.sections import Section

_HIDDEN = "HIDDEN"


def given_values(section: Section) -> dict[str, Any]:
    """The keys that were set. One that was cleared is "", since a null would count as not given."""

    def with_blanks(values: dict[str, Any]) -> dict[str, Any]:
        return {key: with_blanks(own) if isinstance(own, dict) else _or_blank(own) for key, own in values.items()}

    return with_blanks(section.model_dump(mode="json", exclude_unset=True))


def joined(cluster: Config, deployments: Sequence[tuple[Config, float]]) -> Config:
    """The reverse of `listed_deployments`. The first deployment of each name takes what the others' shares leave."""
    (top, _), *others = deployments
    mains = {served_name(top): top}
    entries = []
    for own, share in others:
        name = served_name(own)
        main = mains.get(name)
        mains.setdefault(name, own)
        inherited = deployment_config(cluster, name, ModelKeys(model=own.model), main)
        values = _changes(*(model_keys(config).model_dump(mode="json") for config in (own, inherited)))
        values |= {"model": own.model, "name": name} | ({"share": float(f"{share:.9g}")} if main else {})
        entries.append(DeploymentConfig.model_validate(values))
    router = cluster.router.model_copy(update={"model_name": served_name(top)})
    return cluster.model_copy(update=dict(model_keys(top)) | {"router": router, "deployments": tuple(entries)})


@functools.lru_cache(maxsize=8)
def as_yaml(config: Config) -> str:
    """Every key, except that a listed deployment has only those that were set."""
    values = config.model_copy(update={"router": without_secrets(config.router)}).model_dump(mode="json")
    values["deployments"] = [{"name": own.name} | given_values(own) for own in config.deployments]
    return yaml.safe_dump({"version": config.version} | values, sort_keys=False, allow_unicode=True)


def without_secrets(router: RouterConfig) -> RouterConfig:
    """A URL can hold a secret before its host, or in its query."""

    def hide(url: str | None) -> str | None:
        return url and re.sub(r"\?.*", f"?{_HIDDEN}", re.sub(r"//[^/]*@", f"//{_HIDDEN}@", url, count=1))

    fallback = router.fallback.model_copy(update={"url": hide(router.fallback.url)})
    return router.model_copy(update={"fallback": fallback, "otlp_endpoint": hide(router.otlp_endpoint)})


def _changes(values: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    changed = {key: own for key, own in values.items() if own != base[key]}
    return {key: _changes(own, base[key]) if isinstance(own, dict) else _or_blank(own) for key, own in changed.items()}


def _or_blank(value: Any) -> Any:
    return "" if value is None else value
