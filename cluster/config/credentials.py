"""Loading the keys file and the TLS files, before anything starts. No error message here may quote an API key."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from moesaic.cluster.config.schema import FallbackConfig, TlsConfig
from moesaic.cluster.config.sections import Positive, Section, Version, from_text
from moesaic.cluster.config.yaml_files import read_yaml
from moesaic.cluster.user_io.text_files import read_text
from moesaic.protos.contracts.settings import FallbackSettings, TlsSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import ConfigError

_KEY_PATTERN = r"^[!-~]+$"  # printable ASCII, without spaces
_MIN_KEY_LENGTH = 8
_KEY_RULE = f"{_MIN_KEY_LENGTH} or more ASCII characters, without spaces"
_NOT_PEM = "they are not a PEM certificate and its unencrypted key"


_Key = Annotated[str, Field(min_length=_MIN_KEY_LENGTH, pattern=_KEY_PATTERN), from_text(str.strip)]
_Keys = Annotated[
    tuple[_Key, ...],
    Field(description=f"a list such as [KEY, KEY], in which each key has {_KEY_RULE}"),
    BeforeValidator(lambda value: [value] if isinstance(value, str) and "," not in value else value),
]


class TenantConfig(Section):
    """One tenant's entry in the keys file. docs/sharing.md explains each field."""

    key: Annotated[_Key | None, Field(description=_KEY_RULE)] = None
    keys: _Keys = ()
    read_only_keys: _Keys = ()
    admin: bool = False
    share: Positive = 1.0
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None


class KeysFile(Section):
    """The whole keys file."""

    version: Version = 1
    tenants: dict[str, TenantConfig]


_KEY_FIELDS = ("key", "keys", "read_only_keys")
_LAYOUT = f"a tenant is 'NAME: {{key: KEY}}' under 'tenants:', with the fields {', '.join(TenantConfig.model_fields)}"


def load_tenants(path: Path | None) -> tuple[Tenant, ...]:
    if not path:
        return ()
    values = _group_by_tenant(read_yaml(path, "keys file", read_entry=_with_full_names, is_secret=True))
    try:
        entries = KeysFile.model_validate(values).tenants
    except ValidationError as errors:
        raise ConfigError(f"{path}: {_explain(errors, values)}") from None
    if not entries:  # a cluster without tenants would be open to everyone
        raise ConfigError(f"{path} has no tenant; {_LAYOUT}")
    tenants = tuple(_as_tenant(name, entry) for name, entry in entries.items())
    owners: dict[str, str] = {}
    for tenant in tenants:
        if not (tenant.keys or tenant.read_only_keys):
            raise ConfigError(f"{path}: {_label(tenant.name, values)} has no key; {_LAYOUT}")
        if set(tenant.keys) & set(tenant.read_only_keys):
            raise ConfigError(f"{path}: a read-only key of {_label(tenant.name, values)} is also one of its other keys")
        for key in (*tenant.keys, *tenant.read_only_keys):
            if (owner := owners.setdefault(key, tenant.name)) != tenant.name:
                raise ConfigError(
                    f"{path}: {_label(owner, values)} and {_label(tenant.name, values)} have the same key"
                )
    return tenants


def _as_tenant(name: str, entry: TenantConfig) -> Tenant:
    first, *others = [key for key in (entry.key, *entry.keys) if key] or [""]
    rules = entry.model_dump(exclude=set(_KEY_FIELDS))
    return Tenant(name, first, other_keys=tuple(others), read_only_keys=entry.read_only_keys, **rules)


def _with_full_names(key: str, value: Any) -> dict[str, Any]:
    """Join nested keys with dots. They cannot be split as in the config, since a tenant's name may have dots."""
    return {f"{key}.{inner}": item for inner, item in value.items()} if isinstance(value, dict) else {key: value}


def _group_by_tenant(entries: dict[str, Any]) -> dict[str, Any]:
    """Put the entries in the shape of `KeysFile`. A tenant's name is everything between `tenants.` and the field."""
    tenants: dict[str, Any] = {}
    values: dict[str, Any] = {"tenants": tenants}
    for key, value in entries.items():
        name, _, field = key.removeprefix("tenants.").rpartition(".")
        if key.startswith("tenants.") and name:
            tenants.setdefault(name, {})[field] = value
        elif value or key not in KeysFile.model_fields:
            values[key] = value
    return values


def _explain(errors: ValidationError, values: dict[str, Any]) -> str:
    """Describe the first mistake. Any value or unknown word could be a key in the wrong place, so none is quoted."""
    error = errors.errors()[0]
    match error["type"], error["loc"]:
        case _, ("version",):
            return f"the version must be {error['ctx']['error']}"
        case "value_error", ("tenants", str(name), field):
            return f"the {field} of {_label(name, values)} must be {error['ctx']['error']}"
        case _, ("tenants", str(name), _):
            return f"an entry of {_label(name, values)} is misspelt or out of place; {_LAYOUT}"
    return f"an entry is misspelt or out of place; {_LAYOUT}"


def _label(name: str, values: dict[str, Any]) -> str:
    """Refer to a tenant by its name, or by its number if the name could be a key."""
    tenants = values["tenants"]
    has_own_key = any(
        len(key) >= _MIN_KEY_LENGTH and re.fullmatch(_KEY_PATTERN, key) for key in _keys_in(tenants[name])
    )
    if not has_own_key or any(key and key in name for entry in tenants.values() for key in _keys_in(entry)):
        return f"tenant number {list(tenants).index(name) + 1}"
    return f"'{name}'"


def _keys_in(entry: dict[str, Any]) -> list[str]:
    """The keys of a tenant's entry that has not been validated."""
    lists = [own if isinstance(own, list) else [own] for own in map(entry.get, _KEY_FIELDS)]
    return [key.strip() for keys in lists for key in keys if isinstance(key, str)]


def load_tls(config: TlsConfig) -> TlsSettings | None:
    if config == TlsConfig():
        return None
    if not (config.certificate and config.key):
        raise ConfigError("TLS needs both router.tls.certificate and router.tls.key")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.certificate, config.key, password=lambda: b"")
    except OSError as error:
        reason = _NOT_PEM if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"cannot use {config.certificate} and {config.key} for TLS: {reason}") from None
    return TlsSettings(config.certificate, config.key)


def load_fallback(config: FallbackConfig) -> FallbackSettings | None:
    if config == FallbackConfig():
        return None
    if config.address and config.url:
        raise ConfigError("router.fallback takes an address or a url, not both")
    if not (config.address or config.url) and config != FallbackConfig(model=config.model):
        raise ConfigError("router.fallback needs an address or a url")
    if config.url and config.url.startswith("http:") and (config.tls or config.tls_ca):
        raise ConfigError("router.fallback.url must begin with https:// to use TLS")
    key = read_text(config.key_file, "key file").strip() if config.key_file else None
    if key is not None and not re.fullmatch(_KEY_PATTERN, key):
        raise ConfigError(f"{config.key_file} must hold the fallback's API key, and nothing else")
    if config.tls_ca:
        try:
            ssl.create_default_context(cafile=config.tls_ca)
        except OSError as error:
            reason = "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise ConfigError(f"cannot use {config.tls_ca} for the fallback: {reason}") from None
    return FallbackSettings(config.address, key, config.tls_ca or config.tls, config.url, config.model)
