"""Sending one request to the server under test, and timing its stream."""

import asyncio
import contextlib
import errno
import json
import os
import re
import ssl
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote

import aiohttp
from yarl import URL

from moesaic.cluster.load.workloads import Request, Shape
from moesaic.protos.errors import ConfigError, UnavailableError
from moesaic.router.admission.auth import DEPLOYMENT_KEY
from moesaic.router.messages.openai_stream import (
    BrokenStreamError,
    Chunk,
    error_message,
    listed_models,
    read_chunks,
    read_start,
    safe_to_show,
)

OUT_OF_FILES = "this client could not open another connection"

_BAD_ENDINGS = ("abort", "cancelled", "content_filter", "error")
_LIST_TIMEOUT_S = 30


@dataclass(slots=True)
class Outcome:
    """What became of one request. Times are those of `time.perf_counter`, in seconds."""

    due_s: float  # latencies count from here, even if the request was sent later
    shape: Shape | None = None  # the lengths that were asked for, if the prompt was made up
    first_s: float | None = None
    last_s: float = 0.0  # when the answer ended, or the request failed
    longest_pause_s: float = 0.0
    answers: int = 0
    pieces: int = 0  # the chunks with output
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    counted_tokens: int | None = None  # of output, as the server counts them
    deployment: str | None = None
    fingerprint: str | None = None
    status: int | None = None
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        if self.counted_tokens is None:
            return self.pieces
        # Of several answers, llama.cpp counts only one.
        return max(self.counted_tokens, self.pieces) if self.answers > 1 else self.counted_tokens


@dataclass(frozen=True)
class Target:
    """How to reach a server."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    tls_ca: Path | None = None
    timeout_s: float = 600.0  # for each request


class Server:
    """A client of the server. It follows no redirect and uses no proxy, so that it times only that server."""

    def __init__(self, session: aiohttp.ClientSession, url: URL, api_key: str, timeout_s: float) -> None:
        self.name = str(url.with_query(None))
        self._session = session
        self._url = url
        self._api_key = api_key
        self._timeout_s = timeout_s

    async def first_model(self) -> str:
        try:
            async with asyncio.timeout(_LIST_TIMEOUT_S), self._call("GET", "models", None) as response:
                await _check_status(response)
                models = listed_models(await read_start(response.content.iter_any()))
        except (UnavailableError, aiohttp.ClientError, OSError) as error:
            raise UnavailableError(f"cannot list the models at {self.name}: {self._describe(error)}") from None
        if not models:
            raise UnavailableError(f"{self.name} lists no model: check the URL, or name one with --model")
        return models[0].id

    async def send(self, request: Request, outcome: Outcome) -> Outcome:
        """Fill in the outcome. A request is sent once, whatever happens to it."""
        content = json.dumps(request.body | {"stream": True}).encode()
        try:
            async with asyncio.timeout(self._timeout_s), self._call("POST", request.route, content) as response:
                outcome.status = response.status
                if deployment := response.headers.get(DEPLOYMENT_KEY):
                    outcome.deployment = safe_to_show(unquote(deployment), self._api_key)
                await _check_status(response)
                if response.content_type != "text/event-stream":
                    raise BrokenStreamError("does not stream its answer")
                await self._time_stream(response, request, outcome)
        except (UnavailableError, aiohttp.ClientError, OSError) as error:
            outcome.last_s = time.perf_counter()
            outcome.error = self._describe(error)
        return outcome

    async def _time_stream(self, response: aiohttp.ClientResponse, request: Request, outcome: Outcome) -> None:
        is_finished: dict[int, bool] = {}
        async for chunk in read_chunks(response.content.iter_any()):
            now_s = time.perf_counter()
            _take_counts(chunk, outcome)
            if chunk.system_fingerprint and not outcome.fingerprint:
                outcome.fingerprint = safe_to_show(chunk.system_fingerprint, self._api_key)
            for choice in chunk.choices or ():
                if choice.finish_reason in _BAD_ENDINGS:
                    raise BrokenStreamError(f"ended the answer early, for the reason '{choice.finish_reason}'")
                if not (choice.has_output or choice.finish_reason):  # many servers send the role before any token
                    continue
                is_finished[choice.index] = is_finished.get(choice.index) or bool(choice.finish_reason)
                if choice.has_output:
                    outcome.pieces += 1
                if outcome.first_s is None:
                    outcome.first_s = now_s
                else:
                    outcome.longest_pause_s = max(outcome.longest_pause_s, now_s - outcome.last_s)
                outcome.last_s = now_s
        outcome.answers = len(is_finished)
        asked = request.body.get("n")
        if not all(is_finished.values()) or outcome.answers < max(1, asked if isinstance(asked, int) else 1):
            raise BrokenStreamError("ended the stream before the answer was whole")

    def _call(
        self, method: str, route: str, content: bytes | None
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        url = (self._url / route).with_query(self._url.query)
        return self._session.request(method, url, data=content, allow_redirects=False)

    def _describe(self, error: Exception) -> str:
        match error:
            case BrokenStreamError():
                cause = f"the server {error}"
            case UnavailableError():
                cause = str(error)
            case aiohttp.ClientConnectorCertificateError():
                cause = "the server's certificate is not trusted: give its CA with --tls-ca"
            case aiohttp.ClientSSLError():
                cause = "the TLS handshake failed: check that the server speaks https"
            case aiohttp.ClientConnectorDNSError():
                cause = "the host's name is not known"
            case OSError(errno=errno.EMFILE | errno.ENFILE | errno.EADDRNOTAVAIL):
                cause = OUT_OF_FILES
            case aiohttp.ClientConnectorError(errno=int(number)):
                cause = f"cannot connect: {os.strerror(number)}"
            case aiohttp.ClientConnectorError():
                cause = "cannot connect"
            case TimeoutError():
                cause = "timed out"
            case aiohttp.ClientResponseError():
                cause = "the server does not speak HTTP at this port"
            case _:
                cause = "the server broke the connection"
        return safe_to_show(cause, self._api_key)


@contextlib.asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Server]:
    url = _base_url(target.url)
    key = (target.api_key or "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise ConfigError("the API key must be ASCII characters, without spaces")
    if target.tls_ca and url.scheme != "https":
        raise ConfigError("--tls-ca needs a --url that begins with https://")
    try:
        tls = ssl.create_default_context(cafile=target.tls_ca) if url.scheme == "https" else True
    except OSError as error:
        reason = "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"cannot use {target.tls_ca}: {reason}") from None
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    async with aiohttp.ClientSession(
        # llama.cpp closes a connection after a stream without saying so, and reusing it would count as a failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls),
        headers=headers | ({"authorization": f"Bearer {key}"} if key else {}),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
    ) as session:
        yield Server(session, url, key, target.timeout_s)


def _base_url(text: str) -> URL:
    """People give the server's root, its /v1 or a whole route."""
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ConfigError("--url must be like http://127.0.0.1:8000/v1")
    if url.user or url.password:
        raise ConfigError("--url cannot have a user or a password: use --api-key")
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/")) if url.path.strip("/") else "/v1"
    return url.with_path(path, keep_query=True)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != HTTPStatus.OK:
        message = error_message(await read_start(response.content.iter_any()))
        raise UnavailableError(f"status {response.status}: {message}")


def _take_counts(chunk: Chunk, outcome: Outcome) -> None:
    if counts := chunk.usage:
        outcome.prompt_tokens = counts.prompt_tokens
        outcome.counted_tokens = counts.completion_tokens
        outcome.cached_tokens = counts.prompt_tokens_details.cached_tokens if counts.prompt_tokens_details else None
