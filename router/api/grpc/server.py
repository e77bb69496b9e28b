"""The gRPC port, with the standard health and reflection services."""

import asyncio
import contextlib
import resource
import socket
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moesaic.protos.errors import ConfigError
from moesaic.protos.process.network import SERVER_OPTIONS, Address, listen
from moesaic.router.api.grpc.message_limits import WINDOW_BYTES, MessageLimiter
from moesaic.router.api.grpc.services import GrpcApi
from moesaic.router.api.http.certificate import Certificate
from moesaic.router.core.request_path import Router
from moesaic.router.messages.validation import MAX_REQUEST_BYTES

_INFERENCE = "moesaic.v1.Inference"
_MAX_CONNECTIONS = 8192
_NO_LIMIT_S = 1e6
_SETTLE_S = 2.0  # for calls that are on their way to the router, and for replies that are on their way out
_OPTIONS = {
    # Without these, gRPC cancels calls that wait to be accepted: when there are 1,000 of them, or after 30 seconds.
    "grpc.server.max_pending_requests": 1 << 16,
    "grpc.server.max_pending_requests_hard_limit": 1 << 16,
    "grpc.server_max_unrequested_time_in_server": 24 * 3600,
    # Clients may ping as often as they like.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    # Above the limit on a request, so that one just over it gets our own error message, and not gRPC's.
    "grpc.max_receive_message_length": 2 * MAX_REQUEST_BYTES,
    # A message that is not being read yet gets a small window, which gRPC would otherwise grow to megabytes.
    "grpc.http2.lookahead_bytes": WINDOW_BYTES,
    "grpc.http2.bdp_probe": 0,
    "grpc.server_handshake_timeout_ms": 30_000,
    "grpc.max_connection_idle_ms": 300_000,  # a client connects again by itself
}


class GrpcServer:
    """The server on the gRPC port."""

    def __init__(self, router: Router, address: Address, certificate: Certificate | None, api: GrpcApi) -> None:
        self.address = address
        self._router = router
        self._certificate = certificate
        self._given = certificate  # the one that gRPC has
        self._tasks: list[asyncio.Task[None]] = []
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        options = dict(SERVER_OPTIONS) | _OPTIONS
        options["grpc.max_allowed_incoming_connections"] = min(most_files // 4, _MAX_CONNECTIONS)
        self._limiter = MessageLimiter(router.metrics.registry)
        self._server = grpc.aio.server(interceptors=[self._limiter], options=list(options.items()))
        self._health: Any = health.aio.HealthServicer()
        api.add_to(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [_INFERENCE, "moesaic.v1.Admin", health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)
        # It starts before the port is bound, since nothing else clears the event on which the controller's poll waits.
        self._tasks.append(asyncio.create_task(self._follow_health()))

    def bind(self) -> None:
        address = self.address
        with listen(address, "router.grpc_port") as probe:  # gRPC does not say why it cannot bind
            bound_host, port = probe.getsockname()[:2]
        try:
            port = self._bind_ipv4_only(port) if bound_host == "0.0.0.0" else self._bind(str(address))
        except RuntimeError:
            raise ConfigError(f"cannot listen on {address} (router.grpc_port)") from None
        self.address = Address(address.host, port)

    async def start(self) -> None:
        await self._publish_health()
        await self._server.start()

    def use(self, certificate: Certificate) -> None:
        self._certificate = certificate

    async def leave(self) -> None:
        """Free the port, tell clients to connect again for their next call, and return once open calls have ended."""
        self._stopping = asyncio.create_task(self._server.stop(grace=_NO_LIMIT_S))
        await asyncio.wait([self._stopping], timeout=_SETTLE_S)
        await self._limiter.wait_until_idle()
        await asyncio.wait([self._stopping], timeout=_SETTLE_S)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace=1)  # time for open streams to be told why they end

    def _bind_ipv4_only(self, port: int) -> int:
        """gRPC takes 0.0.0.0 to mean IPv6 as well, unless the port is in use there. So hold it while gRPC binds."""
        with contextlib.ExitStack() as taken:
            with contextlib.suppress(OSError):  # then gRPC cannot have it either
                taken.enter_context(socket.create_server(("::", port), family=socket.AF_INET6))
            return self._bind(f"0.0.0.0:{port}")

    def _bind(self, address: str) -> int:
        if not self._certificate:
            return self._server.add_insecure_port(address)
        fetch: Any = self._new_certificate  # gRPC takes None for no change, though its type stubs do not say so
        credentials = grpc.dynamic_ssl_server_credentials(_for_grpc(self._certificate), fetch)
        return self._server.add_secure_port(address, credentials)

    def _new_certificate(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake, on a thread of its own."""
        certificate = self._certificate
        if not certificate or certificate is self._given:
            return None
        self._given = certificate
        return _for_grpc(certificate)

    async def _follow_health(self) -> None:
        changed = self._router.ready_may_have_changed
        while await changed.wait():
            changed.clear()
            await self._publish_health()

    async def _publish_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", _INFERENCE):
            await self._health.set(service, states.SERVING if self._router.ready else states.NOT_SERVING)


def _for_grpc(certificate: Certificate) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(certificate.key, certificate.chain)])
