"""A fallback that is any server with OpenAI's API."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus
from pathlib import Path

import aiohttp
import pydantic_core
from yarl import URL

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.protos.errors import OverloadedError, UnavailableError
from moesaic.protos.inference_pb2 import GenerateReply, GenerateRequest
from moesaic.router.admission.auth import FORWARDED_KEY, REQUEST_ID_KEY, TRACEPARENT_KEY, Caller
from moesaic.router.dispatch.fallback.reply_writer import write_replies
from moesaic.router.dispatch.fallback.request_body import InexpressibleError, request_body
from moesaic.router.messages.openai_stream import (
    BrokenStreamError,
    ListedModel,
    error_message,
    listed_models,
    read_chunks,
    read_start,
    safe_to_show,
)

ADMISSION_TIMEOUT_S = 10.0
SILENCE_TIMEOUT_S = 300.0  # before each reply; a server's keep-alive comments do not count

_OWNERS_WITH_EXTENSIONS = ("moesaic", "vllm")  # as /models names them


class OtherServer:
    """A client of the other server. It follows no redirect, uses no proxy and keeps no cookie."""

    def __init__(self, settings: FallbackSettings) -> None:
        self._url = URL(str(settings.url))
        self._name = settings.model
        self._api_key = settings.api_key
        # Clients see errors, and the rest of a URL can hold a secret.
        self._error_start = f"this cluster cannot serve now, and its fallback at {self._url.host_port_subcomponent}"
        self._headers = {FORWARDED_KEY: "1", "accept-encoding": "identity"}
        if settings.api_key:
            self._headers["authorization"] = f"Bearer {settings.api_key}"
            self._url = self._url.with_user(None)
        self._tls = ssl.create_default_context(cafile=settings.tls if isinstance(settings.tls, Path) else None)
        self._session: aiohttp.ClientSession | None = None
        self._listed: ListedModel | None = None

    async def replies(self, request: GenerateRequest, caller: Caller) -> AsyncGenerator[GenerateReply]:
        try:
            async with contextlib.AsyncExitStack() as cleanup:
                async with asyncio.timeout(ADMISSION_TIMEOUT_S):
                    model, response = await self._start(request, caller, cleanup)
                replies = write_replies(read_chunks(response.content.iter_any()), request.sampling.n or 1, model)
                while True:
                    async with asyncio.timeout(SILENCE_TIMEOUT_S):
                        reply = await anext(replies, None)
                    if reply is None:
                        return
                    yield reply
        except (UnavailableError, OverloadedError, aiohttp.ClientError, OSError) as error:
            if not isinstance(error, InexpressibleError):
                self._listed = None  # the server may come back with another model
            # The fallback's own limits and keys are not our client's fault, so it gets an error that it may retry.
            kind = OverloadedError if isinstance(error, OverloadedError) else UnavailableError
            raise kind(f"{self._error_start} {safe_to_show(_describe(error), self._api_key)}") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _start(
        self, request: GenerateRequest, caller: Caller, cleanup: contextlib.AsyncExitStack
    ) -> tuple[str, aiohttp.ClientResponse]:
        """Send the request, and return the model's name and the stream."""
        body = request_body(request)
        model = self._name or (await self._find_model()).id
        if body.extensions and (await self._find_model()).owned_by not in _OWNERS_WITH_EXTENSIONS:
            raise InexpressibleError(f"may ignore {min(body.extensions)}, which is not part of OpenAI's API")
        content = pydantic_core.to_json({"model": model} | body.fields | body.extensions)
        headers = {"content-type": "application/json", REQUEST_ID_KEY: caller.request_id}
        if caller.traceparent:
            headers[TRACEPARENT_KEY] = caller.traceparent
        response = await cleanup.enter_async_context(self._call("POST", body.route, headers, content))
        if response.content_type != "text/event-stream":
            raise BrokenStreamError("does not stream its answer")
        return model, response

    async def _find_model(self) -> ListedModel:
        """The configured model's entry in the server's list, or else the first."""
        if listed := self._listed:
            return listed
        async with self._call("GET", "models", {}) as response:
            models = listed_models(await read_start(response.content.iter_any()))
        if not models:
            raise BrokenStreamError("lists no model")
        self._listed = next((model for model in models if model.id == self._name), models[0])
        return self._listed

    @contextlib.asynccontextmanager
    async def _call(
        self, method: str, route: str, headers: dict[str, str], content: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        self._session = self._session or aiohttp.ClientSession(
            # An idle connection could be closed just as it is reused, and a request is never sent twice.
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=self._tls),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
        )
        url = (self._url / route).with_query(self._url.query)
        async with self._session.request(method, url, headers=headers, data=content, allow_redirects=False) as response:
            if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):  # its message may quote part of it
                raise UnavailableError(f"does not accept this cluster's key (status {response.status})")
            if response.status != HTTPStatus.OK:
                kind = OverloadedError if response.status == HTTPStatus.TOO_MANY_REQUESTS else UnavailableError
                message = error_message(await read_start(response.content.iter_any()))
                raise kind(f"answers with status {response.status}: {message}")
            yield response


def _describe(error: Exception) -> str:
    """aiohttp's own messages are left out, since they can hold the whole URL."""
    match error:
        case UnavailableError() | OverloadedError():
            return str(error)
        case TimeoutError():
            return "is silent"
        case aiohttp.ClientConnectorCertificateError():
            return "has a certificate that is not trusted"
        case aiohttp.ClientConnectorError():
            return "cannot be reached"
    return "broke the connection"
