"""Who is calling, and what they may call."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import AuthenticationError, PermissionDeniedError

REQUEST_ID_KEY = "x-request-id"
FORWARDED_KEY = "x-moesaic-forwarded"
DEPLOYMENT_KEY = "x-moesaic-deployment"
TRACEPARENT_KEY = "traceparent"
ANYONE = Tenant("")

_SAFE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Caller:
    """What a call's headers say about who makes it."""

    request_id: str
    authorization: str = field(repr=False)  # the header, or ""
    is_forwarded: bool = False  # by a cluster whose fallback this is
    traceparent: str = ""  # the W3C Trace Context header, or ""

    @classmethod
    def of(
        cls, request_id: str | None, authorization: str | None, is_forwarded: bool = False, traceparent: str = ""
    ) -> "Caller":
        """A caller with the client's own request id if that is safe in a header and a log, or else with a new one."""
        if not (request_id and _SAFE_REQUEST_ID.fullmatch(request_id)):
            request_id = secrets.token_hex(12)
        if not _SAFE_REQUEST_ID.fullmatch(traceparent):  # it too is passed on in a header
            traceparent = ""
        return cls(request_id, authorization or "", is_forwarded, traceparent)


def _digest(key: str) -> bytes:
    """Keys are looked up by digest, so that the time of a lookup tells nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _bearer_key(caller: Caller) -> str:
    scheme, _, key = caller.authorization.strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


class Access:
    """Checks API keys, and finds the tenant that a key belongs to."""

    def __init__(self, tenants: Sequence[Tenant], on_loopback: bool) -> None:
        self._on_loopback = on_loopback
        self.set_tenants(tenants)

    def set_tenants(self, tenants: Sequence[Tenant]) -> None:
        self._needs_key = bool(tenants)
        self._tenants = {_digest(key): tenant for tenant in tenants for key in tenant.keys}
        self._readers = {_digest(key) for tenant in tenants for key in tenant.read_only_keys}
        self.has_admin_key = any(tenant.admin for tenant in self._tenants.values())

    def tenant(self, caller: Caller) -> Tenant:
        """Return the caller's tenant, or raise if its key may not use a model."""
        if not self._needs_key:
            return ANYONE
        if not (key := _bearer_key(caller)):
            raise AuthenticationError("this cluster needs an API key: send 'Authorization: Bearer KEY'")
        if tenant := self._tenants.get(_digest(key)):
            return tenant
        self._refuse_read_only(caller)
        raise AuthenticationError("the API key is not one of this cluster's")

    def check_admin(self, caller: Caller) -> None:
        """Raise unless the caller may change the cluster."""
        self._refuse_read_only(caller)
        if self.has_admin_key:
            if not self.tenant(caller).admin:
                raise PermissionDeniedError("this call needs an admin key")
        elif not self._on_loopback:
            raise PermissionDeniedError(
                "the router listens beyond loopback, so this call needs an admin key, and router.keys_file has none"
            )

    def check_reader(self, caller: Caller) -> bool:
        """Raise unless the caller may see the status. Return whether that took a key, as loopback may need none."""
        if self._is_read_only(caller):
            return True
        if self._readers and (self.has_admin_key or not self._on_loopback) and not self.tenant(caller).admin:
            raise PermissionDeniedError("this call needs an admin key or a read-only key")
        self.check_admin(caller)
        return self.has_admin_key

    def _is_read_only(self, caller: Caller) -> bool:
        return _digest(_bearer_key(caller)) in self._readers

    def _refuse_read_only(self, caller: Caller) -> None:
        if self._is_read_only(caller):
            raise PermissionDeniedError("this key is read-only: it may see the status, the config and the metrics")
