"""Which keys a reload may change, and the config that results."""

from collections.abc import Collection

from moesaic.cluster.config.deployments import differences, overlay, served_name
from moesaic.cluster.config.printing import without_secrets
from moesaic.cluster.config.schema import Config, FallbackConfig, ModelKeys, RouterConfig
from moesaic.protos.errors import ConfigError

_FIXED = ("replicas", "host", "grpc_port", "http_port", "model_name")  # of `router`
_READ_AT_START = ("allowed_origins", "keep_alive_s", "stored_responses", "otlp_endpoint")  # by each router


def reloaded(started: Config, running: Config, given: Config, from_defaults: bool) -> Config:
    """Return `started` with the router's keys from `given`.

    Other keys may be repeated, as they were at the start or as in `running`, so that a whole file can be given.
    """
    for key in sorted(set(differences(given, started)) & set(differences(given, running))):
        section, _, rest = key.partition(".")
        if section in (*ModelKeys.model_fields, "deployments") or key == "router.model_name":
            raise ConfigError(f"{key} belongs to a deployment, so a reload cannot change it: use `moesaic deploy`")
        if section != "router" or rest in _FIXED:
            raise ConfigError(f"{key} cannot change while the cluster runs: start the cluster again to change it")
    old = started.router
    new = overlay(RouterConfig() if from_defaults else old, given.router)
    new = new.model_copy(update={name: getattr(old, name) for name in _FIXED})
    shown = without_secrets(old)
    if new.fallback.url == shown.fallback.url:  # as `moesaic config` printed it
        new = new.model_copy(update={"fallback": new.fallback.model_copy(update={"url": old.fallback.url})})
    if new.otlp_endpoint == shown.otlp_endpoint:
        new = new.model_copy(update={"otlp_endpoint": old.otlp_endpoint})
    if old.keys_file and not new.keys_file:
        raise ConfigError("router.keys_file would be unset, and a reload never opens the cluster to everyone")
    if bool(old.tls.certificate or old.tls.key) != bool(new.tls.certificate or new.tls.key):
        raise ConfigError("a reload can change router.tls, but not turn it on or off: start the cluster again for that")
    if new.fallback != old.fallback:  # one whose model has been undeployed since must not hold up new keys
        names = [served_name(running), *(own.name for own in running.deployments)]
        check_fallback_model(new.fallback, list(dict.fromkeys(names)))
    return started.model_copy(update={"router": new})


def needs_new_routers(old: RouterConfig, new: RouterConfig) -> bool:
    return any(getattr(old, name) != getattr(new, name) for name in _READ_AT_START)


def check_fallback_model(fallback: FallbackConfig, names: Collection[str]) -> None:
    if fallback.model and not (fallback.address or fallback.url) and fallback.model not in names:
        raise ConfigError(f"router.fallback.model is '{fallback.model}', but the models are only {', '.join(names)}")
