"""The HTTP skin: health and metrics."""

import asyncio
import contextlib
from collections.abc import Generator

import uvicorn
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from moesaic.protos.network import Address, listen
from moesaic.router.core import Router


def _app(router: Router) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if router.workers.ready:
            return Response("ready\n", media_type="text/plain")
        return Response("not ready\n", status_code=503, media_type="text/plain")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # signals belong to whoever runs the router


class HttpApi:
    def __init__(self, router: Router, address: Address) -> None:
        self._socket = listen(address, "router.http_port")
        self.address = Address(address.host, self._socket.getsockname()[1])
        config = uvicorn.Config(
            _app(router), log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1
        )
        self._server = _Server(config)

    async def start(self) -> None:
        self._task = asyncio.create_task(self._server.serve([self._socket]))

    async def close(self) -> None:
        self._server.should_exit = True
        await self._task
