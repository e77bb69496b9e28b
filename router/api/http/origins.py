"""Which web pages may call the router.

A browser lets any page send a request to any address, loopback included, and names that page in `Origin`. A page can
also point its own host name at the router (DNS rebinding). It then looks like the router's own page, but for `Host`.
"""

import ipaddress
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from moesaic.protos.errors import PermissionDeniedError
from moesaic.router.admission.auth import DEPLOYMENT_KEY, REQUEST_ID_KEY
from moesaic.router.api.http.errors import error_body


class Origins:
    """The origins that may call the router, and the host names that are the router's own."""

    def __init__(self, allowed: Collection[str], router_host: str) -> None:
        self.allowed = allowed
        self._own_names = {"localhost", router_host.lower()}
        self._listed_names = {_name(origin.partition("://")[2]) for origin in allowed if origin != "*"}

    def allows(self, origin: str, host: str) -> bool:
        if "*" in self.allowed or origin in self.allowed:
            return True
        return origin.partition("://")[2] == host and self._is_own(_name(host))

    def check_host(self, host: str | None) -> None:
        """Refuse a foreign `Host`, which every browser sends. This protects what is open only on loopback."""
        name = _name(host or "")
        if host and not self._is_own(name) and name not in self._listed_names:
            raise PermissionDeniedError(
                f"without an admin key, the page is not served under the name '{name}':"
                " use localhost, or add its origin to router.allowed_origins"
            )

    def _is_own(self, name: str) -> bool:
        """Whether the name is an address, or a name that no outside DNS server controls."""
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._own_names or name.endswith(".localhost")
        return True


class OriginCheck:
    """ASGI middleware that refuses foreign pages, and gives allowed ones their CORS headers."""

    def __init__(self, app: ASGIApp, origins: Origins) -> None:
        self._app = app
        self._origins = origins
        self._with_cors = CORSMiddleware(
            app,
            allow_origins=origins.allowed,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=(REQUEST_ID_KEY, DEPLOYMENT_KEY, "request-id", "retry-after", "retry-after-ms"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if (origin := headers.get("origin")) is None:
            await self._app(scope, receive, send)
        elif self._origins.allows(origin, headers.get("host", "")):
            await self._with_cors(scope, receive, send)
        else:
            message = f"pages from {origin} may not call this cluster: router.allowed_origins does not list it"
            await JSONResponse(error_body(message, 403, path=scope["path"]), 403)(scope, receive, send)


def _name(host: str) -> str:
    """The host without its port, and without the brackets of an IPv6 address."""
    return (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
