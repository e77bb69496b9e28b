"""The gRPC port, with the standard health and reflection services."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moesaic.protos.errors import ConfigError
from moesaic.protos.network import SERVER_OPTIONS, Address, listen
from moesaic.router.core import Router
from moesaic.router.grpc_api import GrpcApi

_INFERENCE, _ADMIN = "moesaic.v1.Inference", "moesaic.v1.Admin"
# Without these, gRPC itself would start to cancel calls once a burst has 1,000 of them waiting to be accepted.
_BURST_OPTIONS = (
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
)


class GrpcServer:
    def __init__(self, router: Router, address: Address, api: GrpcApi) -> None:
        self._router = router
        self._server = grpc.aio.server(options=SERVER_OPTIONS + _BURST_OPTIONS)
        self._health: Any = health.aio.HealthServicer()
        api.add_to(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [_INFERENCE, _ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

        listen(address, "router.grpc_port").close()  # gRPC does not say why it cannot bind
        try:
            self.address = Address(address.host, self._bind(str(address)))
        except RuntimeError:
            raise ConfigError(f"cannot listen on {address} (router.grpc_port)") from None

    async def start(self) -> None:
        await self._publish_health()
        self._health_task = asyncio.create_task(self._follow_health())
        await self._server.start()

    async def close(self) -> None:
        self._health_task.cancel()
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace=1)  # time for open streams to be told why they end

    def _bind(self, address: str) -> int:
        if not (tls := self._router.settings.tls):
            return self._server.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.certificate.read_bytes())])
        return self._server.add_secure_port(address, credentials)

    async def _follow_health(self) -> None:
        changed = self._router.workers.changed
        while await changed.wait():
            changed.clear()
            await self._publish_health()

    async def _publish_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", _INFERENCE):
            await self._health.set(service, states.SERVING if self._router.ready else states.NOT_SERVING)
