"""Oversized and malformed requests, sent beside the ordinary ones. Each must get a 4xx."""

import contextlib
import http.client
import json
import random
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from bench.harness.checked_streams import Outages
from bench.harness.oversized_requests import CHAT, MALFORMED, oversized

_TIMEOUT_S = 200
_PAUSE_S = 1.0


class BadRequest(NamedTuple):
    name: str
    path: str
    body: bytes


def bad_requests(context_tokens: int) -> list[BadRequest]:
    requests = [BadRequest(repr(body[:80]), path, body) for path, body in MALFORMED]
    for kind in oversized(context_tokens):
        # How many tokens a text has depends on the model, so only a far larger one is sure to be too large.
        sizes = [10 * kind.limit] if kind.name.startswith("tokens ") else [kind.limit + 1, 10 * kind.limit]
        requests += [BadRequest(f"{size:,} {kind.name}", kind.path, kind.body(size)) for size in sizes]
    return [*requests, *_senseless()]


def _senseless() -> Iterator[BadRequest]:
    """Valid JSON that cannot be answered."""

    def chat(**fields: object) -> bytes:
        return json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1} | fields).encode()

    def under(schema: object) -> bytes:
        return chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})

    chats = {
        "a message that is a number": chat(messages=[7]),
        "a number of 5,000 digits": chat(seed=0).replace(b'"seed": 0', b'"seed": ' + b"9" * 5000),
        "a bias for a token that does not exist": chat(logit_bias={str(2**31 - 1): 1}),
        "a tool without a name": chat(tools=[{"type": "function", "function": {}}]),
        "a schema that refers to nothing": under({"$ref": "#/$defs/absent"}),
        "a schema that nothing satisfies": under({"type": "integer", "minimum": 2, "maximum": 1}),
        "a pattern that does not close": under({"type": "string", "pattern": "(a"}),
    }
    yield from (BadRequest(name, CHAT, body) for name, body in chats.items())


class BadRequests:
    """Sends them to one router in a shuffled order, about one a second, on a thread."""

    def __init__(self, address: str, outages: Outages, requests: Sequence[BadRequest], seed: int) -> None:
        self.refused = 0
        self.faults: list[str] = []
        self._address, self._outages, self._requests = address, outages, requests
        self._rng = random.Random(seed)

    def __enter__(self) -> Self:
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._repeat)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_ending.set()
        self._thread.join()

    def send(self, request: BadRequest) -> None:
        started_s = time.monotonic()
        try:
            with contextlib.closing(http.client.HTTPConnection(self._address, timeout=_TIMEOUT_S)) as connection:
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the refusal may come before the end
                    connection.request("POST", request.path, request.body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                status, outcome = response.status, f"status {response.status}, {response.read()[:200]!r}"
        except (OSError, http.client.HTTPException) as error:
            status, outcome = 503, repr(error)
        if 400 <= status < 500:
            self.refused += 1
        elif status != 503 or not self._outages.excuses(started_s):
            self.faults.append(f"{request.name} got {outcome}")

    def _abandon(self, request: BadRequest) -> None:
        """Leave in the middle of the header or of the body."""
        head = f"POST {request.path} HTTP/1.1\r\nHost: {self._address}\r\nContent-Length: {len(request.body)}\r\n\r\n"
        whole = head.encode() + request.body
        host, _, port = self._address.rpartition(":")
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), _TIMEOUT_S) as connection:
            connection.sendall(whole[: self._rng.randrange(len(whole))])

    def _repeat(self) -> None:
        while True:
            for request in self._rng.sample(self._requests, len(self._requests)):
                if self._is_ending.wait(self._rng.uniform(0, 2 * _PAUSE_S)):
                    return
                self.send(request)
                if self._rng.random() < 0.2:
                    self._abandon(request)
