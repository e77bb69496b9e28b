"""Loads on a router's connections: clients that are silent or slow, never read, or send too much.

Each function takes a loopback address, blocks until its load is over, and returns what the clients saw. The constants
and `connection_limit` give the router's limits, so a caller can go to each one, just past it, and to ten times it.
"""

import asyncio
import contextlib
import gzip
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc
import uvloop

from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.process.network import CHANNEL_OPTIONS, Address, is_loopback

REQUEST_BYTES = 8 << 20
HEADER_BYTES = 32 << 10
CHUNKS = 8192
FULL_BODIES = 12  # of the largest size, that a port holds at once
GRPC_READERS = 8

# These two stand in place of a status.
OPEN = "open"  # no reply had come by the end of the wait
CLOSED = "closed"  # the connection ended without a reply

_SMALL_BODY = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
_HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
_TOKENIZE = "/moesaic.v1.Inference/Tokenize"
_PROBE_INTERVAL_S = 0.25
_PROBE_TIMEOUT_S = 30


@dataclass(frozen=True)
class Outcome:
    """What the clients of one load saw."""

    statuses: Counter[str]  # HTTP's numbers or gRPC's names
    slowest_s: dict[str, float]  # for each status
    probes: Counter[str]  # the statuses of small calls made meanwhile: /health, or gRPC's Tokenize
    slowest_probe_s: float

    def __str__(self) -> str:
        seen = ", ".join(
            f"{count} {status} in {self.slowest_s[status]:.2f} s" for status, count in self.statuses.items()
        )
        return f"{seen}; probes {dict(self.probes)} in {self.slowest_probe_s:.2f} s"


def connection_limit(most_files: int, max_requests: int = 2048) -> int:
    """The most HTTP connections that a router with this `ulimit -n` keeps open."""
    return min(most_files // 2, max_requests + 2048)


def silent(address: Address, count: int, wait_s: float = 40) -> Outcome:
    return _http(address, count, b"", wait_s)


def half_headers(address: Address, count: int, wait_s: float = 40) -> Outcome:
    return _http(address, count, b"POST /v1/completions HTTP/1.1\r\nHost: local", wait_s)


def stalled_uploads(address: Address, count: int, size_bytes: int = REQUEST_BYTES, wait_s: float = 40) -> Outcome:
    """Clients that each send all of a body except its last byte."""
    return _http(address, count, post(_SMALL_BODY.ljust(size_bytes))[:-1], wait_s)


def burst(address: Address, count: int, body: bytes = _SMALL_BODY, wait_s: float = 60) -> Outcome:
    """Completions, each on a connection of its own, all at once. A client leaves when it has its status."""
    return _http(address, count, post(body), wait_s)


def large_bodies(address: Address, count: int, size_bytes: int, wait_s: float = 60) -> Outcome:
    return _http(address, count, post(_SMALL_BODY.ljust(size_bytes)), wait_s)


def gzip_bodies(address: Address, count: int, expanded_bytes: int, wait_s: float = 60) -> Outcome:
    return _http(
        address, count, post(gzip.compress(_SMALL_BODY.ljust(expanded_bytes)), "Content-Encoding: gzip"), wait_s
    )


def large_headers(address: Address, count: int, size_bytes: int, wait_s: float = 60) -> Outcome:
    """`size_bytes` counts from the request's first byte to the end of its blank line."""
    start = b"GET /health HTTP/1.1\r\nHost: localhost\r\nX-Padding: "
    end = b"\r\n\r\n"
    return _http(address, count, start.ljust(size_bytes - len(end), b"x") + end, wait_s)


def tiny_chunks(address: Address, count: int, chunks: int, wait_s: float = 60) -> Outcome:
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    body = b"".join(b"1\r\n%c\r\n" % byte for byte in _SMALL_BODY.ljust(chunks))
    return _http(address, count, head + body + b"0\r\n\r\n", wait_s)


def never_reading(
    address: Address, count: int, body: bytes, path: str = "/v1/completions", wait_s: float = 10
) -> Outcome:
    """Clients that read only their reply's status, and stay for `wait_s`. Give a `body` that has a large reply."""
    return _http(address, count, post(body, path=path), wait_s, stays=True)


def grpc_messages(address: Address, count: int, size_bytes: int, channels: int = 4, wait_s: float = 60) -> Outcome:
    """Calls to Tokenize, all at once, whose messages are padded with an unknown field."""
    message = padded_message(size_bytes)

    async def call(channel: grpc.aio.Channel) -> None:
        await _tokenize(channel, message, wait_s)

    return _grpc(address, count, channels, call)


def grpc_silent_calls(address: Address, count: int, channels: int = 4, wait_s: float = 10) -> Outcome:
    """Calls that never send their message."""

    async def call(channel: grpc.aio.Channel) -> None:
        await channel.stream_stream(_TOKENIZE)(timeout=wait_s).read()

    return _grpc(address, count, channels, call)


def post(body: bytes, *headers: str, path: str = "/v1/completions") -> bytes:
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def padded_message(size_bytes: int) -> bytes:
    request = GenerateRequest(prompt="a").SerializeToString()
    tag = b"\xfa\x7f"  # of field 2047, which holds bytes
    length_bytes = 5
    padding = size_bytes - len(request) - len(tag) - length_bytes
    if padding < 0:
        return request
    length = bytes((padding >> shift) & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))
    return request + tag + length + bytes(padding)


def _http(address: Address, count: int, request: bytes, wait_s: float, stays: bool = False) -> Outcome:
    async def run() -> Outcome:
        async with contextlib.AsyncExitStack() as end:
            stack = end if stays else None
            return await _measure(
                [_exchange(address, request, wait_s, stack) for _ in range(count)],
                lambda: _exchange(address, _HEALTH, _PROBE_TIMEOUT_S, None),
                wait_s if stays else 0,
            )

    _check_loopback(address)
    return uvloop.run(run())


async def _exchange(
    address: Address, request: bytes, wait_s: float, close_with: contextlib.AsyncExitStack | None
) -> str:
    with contextlib.ExitStack() as closing:
        try:
            async with asyncio.timeout(wait_s):
                reader, writer = await asyncio.open_connection(*address)
                (close_with or closing).callback(writer.transport.abort)
                writer.write(request)
                words = (await reader.readline()).split()
        except TimeoutError:
            return OPEN
        except ConnectionError:
            return CLOSED
    return words[1].decode() if words else CLOSED


def _grpc(address: Address, count: int, channels: int, call: Callable[[grpc.aio.Channel], Awaitable[None]]) -> Outcome:
    async def status(running: Awaitable[object]) -> str:
        try:
            await running
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return "OK"

    async def run() -> Outcome:
        options = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0))
        async with contextlib.AsyncExitStack() as stack:
            own, *loaded = [
                await stack.enter_async_context(grpc.aio.insecure_channel(str(address), options))
                for _ in range(channels + 1)
            ]
            return await _measure(
                [status(call(loaded[number % channels])) for number in range(count)],
                lambda: status(_tokenize(own, padded_message(0), _PROBE_TIMEOUT_S)),
            )

    _check_loopback(address)
    return uvloop.run(run())


async def _tokenize(channel: grpc.aio.Channel, message: bytes, timeout_s: float) -> None:
    method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_TOKENIZE)
    await method(message, timeout=timeout_s)


async def _measure(clients: list[Awaitable[str]], probe: Callable[[], Awaitable[str]], least_s: float = 0) -> Outcome:
    started_s = time.monotonic()
    statuses: Counter[str] = Counter()
    slowest_s: dict[str, float] = {}

    async def record(client: Awaitable[str]) -> None:
        status = await client
        statuses[status] += 1
        slowest_s[status] = time.monotonic() - started_s

    load = asyncio.gather(asyncio.sleep(least_s), *map(record, clients))
    probes: Counter[str] = Counter()
    slowest_probe_s = 0.0
    while not load.done():
        await asyncio.wait([load], timeout=_PROBE_INTERVAL_S)
        asked_s = time.monotonic()
        probes[await probe()] += 1
        slowest_probe_s = max(slowest_probe_s, time.monotonic() - asked_s)
    await load
    return Outcome(statuses, slowest_s, probes, slowest_probe_s)


def _check_loopback(address: Address) -> None:
    if not is_loopback(address.host):
        raise ValueError(f"these loads are only for a router on loopback, and {address.host} is not")
