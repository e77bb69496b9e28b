"""The router's certificate, in the forms that its two ports need."""

import ssl
from dataclasses import dataclass, field
from typing import Self

from moesaic.protos.contracts.settings import TlsSettings
from moesaic.protos.errors import ConfigError


@dataclass(frozen=True)
class Certificate:
    """A certificate chain with its key. A reload makes a new one, so bad files leave the one in use intact."""

    chain: bytes
    key: bytes = field(repr=False)
    context: ssl.SSLContext

    @classmethod
    def read(cls, files: TlsSettings) -> Self:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(files.certificate, files.key, password=lambda: b"")
            return cls(files.certificate.read_bytes(), files.key.read_bytes(), context)
        except OSError as error:
            is_invalid = isinstance(error, ssl.SSLError)
            reason = "they are not a PEM certificate and its unencrypted key" if is_invalid else error.strerror
            raise ConfigError(f"cannot use {files.certificate} and {files.key} for TLS: {reason}") from None
