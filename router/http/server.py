"""The HTTP server and its table of routes."""

import asyncio
import contextlib
from collections.abc import Callable, Generator

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.network import Address, listen
from moesaic.router.core import Router
from moesaic.router.http.call import Endpoint, error_body
from moesaic.router.http.page import Page
from moesaic.router.http.routes import OpenAiRoutes

_KEEP_ALIVE_S = 75  # longer than clients keep an idle connection, or they would reuse one that we are closing


def _app(router: Router, status: Callable[[], StatusReply]) -> Starlette:
    async def health(request: Request) -> Response:
        return PlainTextResponse("ready\n") if router.ready else PlainTextResponse("not ready\n", 503)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"{request.method} {request.url.path}: {error.detail}"
        return JSONResponse(error_body(message, error.status_code), error.status_code, error.headers)

    openai, page = OpenAiRoutes(router), Page(router, status)
    routes = [
        Route("/", page.frame),
        Route("/page.json", Endpoint(page.figures), methods=["GET"]),
        Route("/v1/chat/completions", Endpoint(openai.chat), methods=["POST"]),
        Route("/v1/completions", Endpoint(openai.complete), methods=["POST"]),
        Route("/v1/models", Endpoint(openai.models), methods=["GET"]),
        Route("/v1/models/{name:path}", Endpoint(openai.models), methods=["GET"]),
        Route("/tokenize", Endpoint(openai.tokenize), methods=["POST"]),
        Route("/detokenize", Endpoint(openai.detokenize), methods=["POST"]),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route})


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # signals belong to whoever runs the router


class HttpApi:
    def __init__(self, router: Router, address: Address, status: Callable[[], StatusReply]) -> None:
        self._socket = listen(address, "router.http_port")
        self.address = Address(address.host, self._socket.getsockname()[1])
        tls = router.settings.tls
        config = uvicorn.Config(
            _app(router, status),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        self._server = _Server(config)

    async def start(self) -> None:
        self._task = asyncio.create_task(self._server.serve([self._socket]))

    async def close(self) -> None:
        self._server.should_exit = True
        await self._task
