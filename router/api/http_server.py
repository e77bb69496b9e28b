"""The HTTP server and its table of routes."""

import asyncio
import contextlib
import functools
import resource
import socket
from collections.abc import Callable

import uvicorn
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.process.network import Address
from moesaic.protos.version import __version__
from moesaic.router.api.anthropic.bodies import CountTokensBody, MessagesBody
from moesaic.router.api.anthropic.routes import anthropic_routes
from moesaic.router.api.http.acceptor import Acceptor
from moesaic.router.api.http.call import Endpoint
from moesaic.router.api.http.certificate import Certificate
from moesaic.router.api.http.connection import Connection
from moesaic.router.api.http.connection_table import ConnectionTable
from moesaic.router.api.http.errors import error_body
from moesaic.router.api.http.openapi import Operation, openapi_document
from moesaic.router.api.http.origins import OriginCheck, Origins
from moesaic.router.api.http.pacing import Pacer
from moesaic.router.api.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from moesaic.router.api.openai.routes import OpenAiRoutes
from moesaic.router.api.page import Page
from moesaic.router.api.responses.body import ResponsesBody
from moesaic.router.api.responses.routes import responses_routes
from moesaic.router.core.request_path import Router

_SPARE_CONNECTIONS = 2048  # beyond those of a full queue. Each lengthens the garbage collector's pauses.
_CLOSE_TIMEOUT_S = 1
_LEAVING_KEEP_ALIVE_S = 5.0  # a connection that is closed just as its client sends a request loses that request
_LEAVING_CHECK_S = 0.1
_OPERATIONS = {
    "POST /v1/chat/completions": Operation("Answer a conversation, as OpenAI's chat API does", ChatBody),
    "POST /v1/completions": Operation("Continue a text", CompletionBody),
    "POST /v1/responses": Operation("Answer a conversation, as OpenAI's Responses API does", ResponsesBody),
    "GET /v1/responses/{id}": Operation("Return a stored response"),
    "DELETE /v1/responses/{id}": Operation("Forget a stored response"),
    "POST /v1/messages": Operation("Answer a conversation, as Anthropic's Messages API does", MessagesBody),
    "POST /v1/messages/count_tokens": Operation("Count the tokens of a conversation", CountTokensBody),
    "GET /v1/models": Operation("List the models"),
    "GET /v1/models/{name}": Operation("Describe a model"),
    "POST /tokenize": Operation("Turn a text or a conversation into tokens", TokenizeBody),
    "POST /detokenize": Operation("Turn tokens into text", DetokenizeBody),
    "GET /health": Operation("Say whether the cluster can serve", needs_key=False, media_type="text/plain"),
    "GET /metrics": Operation("Report metrics for Prometheus", needs_key=False, media_type="text/plain"),
    "GET /version": Operation("Report Moesaic's version", needs_key=False),
    "GET /openapi.json": Operation("Return this document", needs_key=False),
}


def _app(router: Router, status: Callable[[], StatusReply], origins: Origins) -> Starlette:
    async def health(request: Request) -> Response:
        return PlainTextResponse("ready\n") if router.ready else PlainTextResponse("not ready\n", 503)

    async def version(request: Request) -> Response:
        return JSONResponse({"version": __version__})

    @functools.cache
    def document() -> bytes:
        return to_json(openapi_document(routes, _OPERATIONS))

    async def openapi(request: Request) -> Response:
        return Response(document(), media_type="application/json")

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"{request.method} {request.url.path}: {error.detail}"
        body = error_body(message, error.status_code, path=request.url.path)
        return JSONResponse(body, error.status_code, error.headers)

    openai = OpenAiRoutes(router)
    page = Page(router, status, origins)
    routes: list[Route] = [
        Route("/", page.html, include_in_schema=False),
        Route("/page.json", Endpoint(page.data), methods=["GET"], include_in_schema=False),
        Route("/v1/chat/completions", Endpoint(openai.chat), methods=["POST"]),
        Route("/v1/completions", Endpoint(openai.complete), methods=["POST"]),
        *responses_routes(router),
        *anthropic_routes(router),
        Route("/v1/models", Endpoint(openai.models), methods=["GET"]),
        Route("/v1/models/{name:path}", Endpoint(openai.models), methods=["GET"]),
        Route("/tokenize", Endpoint(openai.tokenize), methods=["POST"]),
        Route("/detokenize", Endpoint(openai.detokenize), methods=["POST"]),
        Route("/health", health),
        Route("/metrics", page.metrics),
        Route("/version", version),
        Route("/openapi.json", openapi),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route})


def _most_connections(max_requests: int) -> int:
    """The limit on HTTP connections. It leaves half of the process's file descriptors for gRPC and all else."""
    most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(most_files // 2, max_requests + _SPARE_CONNECTIONS)


class HttpApi:
    """The server on the HTTP port."""

    def __init__(
        self,
        router: Router,
        listener: socket.socket,
        host: str,
        certificate: Certificate | None,
        status: Callable[[], StatusReply],
    ) -> None:
        self.address = Address(host, listener.getsockname()[1])
        settings = router.settings
        origins = Origins(settings.allowed_origins, host)
        config = uvicorn.Config(
            OriginCheck(_app(router, status, origins), origins),
            http="h11",
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=settings.keep_alive_s,  # type: ignore[arg-type]  # a fraction works too
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._table = ConnectionTable(
            _most_connections(settings.max_requests), settings.keep_alive_s, router.metrics.registry
        )
        new_connection = functools.partial(Connection, config, self._server.server_state, self._table, Pacer())
        self._acceptor = Acceptor(listener, certificate.context if certificate else None, self._table, new_connection)

    async def start(self) -> None:
        """Start the server's timer. Connections wait in the backlog until `accept` is called."""
        self._task = asyncio.create_task(self._keep_date_current())

    def accept(self) -> None:
        self._acceptor.accept()

    def use(self, certificate: Certificate) -> None:
        self._acceptor.tls = certificate.context

    def resize(self, max_requests: int) -> None:
        self._table.limit = _most_connections(max_requests)

    async def leave(self) -> None:
        """Leave new connections to another router, and return once the open ones have ended."""
        self._acceptor.stop_accepting()
        self._table.is_leaving = True
        while not self._table.is_empty:
            await asyncio.sleep(_LEAVING_CHECK_S)
            idle = self._table.idle_for(_LEAVING_KEEP_ALIVE_S)
            for connection in [own for own in self._server.server_state.connections if own in idle]:
                if not connection.transport.is_closing():
                    connection.shutdown()

    async def close(self) -> None:
        """Give open replies a moment to end. uvicorn's own shutdown does the same, but by sleeping and polling."""
        self._acceptor.close()
        self._task.cancel()
        state = self._server.server_state
        for connection in list(state.connections):
            connection.shutdown()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._table.wait_until_empty()
                await asyncio.gather(*state.tasks, return_exceptions=True)
        for task in state.tasks:
            task.cancel()

    async def _keep_date_current(self) -> None:
        """Renew the Date header each second. uvicorn's own loop does only that, but wakes ten times as often."""
        while True:
            await self._server.on_tick(0)
            await asyncio.sleep(1)
