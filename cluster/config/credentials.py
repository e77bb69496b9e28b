"""The router's API keys and TLS files, checked before anything starts. No message here quotes a key."""

import ssl
from collections import defaultdict
from pathlib import Path

from pydantic import ValidationError

from moesaic.cluster.config.schema import FallbackConfig, TenantConfig, TlsConfig
from moesaic.cluster.config.yaml_files import read_yaml
from moesaic.cluster.user_io.text_files import read_text
from moesaic.protos.contracts.settings import FallbackSettings, TlsSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import ConfigError

KEYS_VERSION = "1"
_MIN_KEY_LENGTH = 8
_LAYOUT = f"a tenant is 'NAME: {{key: KEY}}' under 'tenants:', with the fields {', '.join(TenantConfig.model_fields)}"


def load_tenants(path: Path | None) -> tuple[Tenant, ...]:
    if not path:
        return ()
    values = read_yaml(path, "keys file")
    if (values.pop("version", None) or KEYS_VERSION).strip() != KEYS_VERSION:
        raise ConfigError(f"{path}: the version must be {KEYS_VERSION} (a later format needs a later Moesaic)")
    entries: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for dotted, text in values.items():
        name, _, field = dotted.removeprefix("tenants.").rpartition(".")
        if not (dotted.startswith("tenants.") and name and field in TenantConfig.model_fields):
            where = f" of '{name}'" if f"tenants.{name}.key" in values else ""  # or the name may be the key
            raise ConfigError(f"{path}: an entry{where} is misspelt or out of place; {_LAYOUT}")
        entries[name] |= {} if text is None else {field: text.strip()}
    for number, fields in enumerate(entries.values(), 1):
        if "key" not in fields:
            raise ConfigError(f"{path}: tenant number {number} has no key; {_LAYOUT}")
    tenants = tuple(_tenant(path, name, fields) for name, fields in entries.items())
    if not tenants:  # which would leave the cluster open
        raise ConfigError(f"{path} has no tenant; {_LAYOUT}")
    owners: dict[str, str] = {}
    for tenant in tenants:
        if (owner := owners.setdefault(tenant.key, tenant.name)) != tenant.name:
            raise ConfigError(f"{path}: '{owner}' and '{tenant.name}' have the same key")
    return tenants


def _tenant(path: Path, name: str, fields: dict[str, str]) -> Tenant:
    key = fields["key"]
    if len(key) < _MIN_KEY_LENGTH or not _is_key(key):
        raise ConfigError(f"{path}: '{name}' needs a key of {_MIN_KEY_LENGTH} or more ASCII characters, without spaces")
    try:
        return Tenant(name, **dict(TenantConfig.model_validate(fields)))
    except ValidationError as errors:
        error = errors.errors()[0]
        raise ConfigError(f"{path}: the {error['loc'][0]} of '{name}' must be {error['ctx']['error']}") from None


def _is_key(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable() and " " not in text


def load_tls(config: TlsConfig) -> TlsSettings | None:
    certificate, key = config.certificate, config.key
    if not certificate and not key:
        return None
    if not (certificate and key):
        raise ConfigError("TLS needs both router.tls.certificate and router.tls.key")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password=lambda: b"")
    except OSError as error:
        reason = "they are not a PEM certificate and its unencrypted key" if isinstance(error, ssl.SSLError) else None
        raise ConfigError(f"cannot use {certificate} and {key} for TLS: {reason or error.strerror}") from None
    return TlsSettings(certificate, key)


def load_fallback(config: FallbackConfig) -> FallbackSettings | None:
    if not config.address:
        if config != FallbackConfig():
            raise ConfigError("router.fallback needs an address")
        return None
    key = read_text(config.key_file, "key file").strip() if config.key_file else None
    if key is not None and not _is_key(key):
        raise ConfigError(f"{config.key_file} must hold the fallback's API key, and nothing else")
    if config.tls_ca:
        try:
            ssl.create_default_context(cafile=config.tls_ca)
        except OSError as error:
            reason = "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise ConfigError(f"cannot use {config.tls_ca} for the fallback: {reason}") from None
    return FallbackSettings(config.address, key, config.tls_ca or config.tls)
