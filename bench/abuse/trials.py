"""The trials: for each limit, a load that can be built in any size."""

import contextlib
import http.client
import json
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bench.harness import connection_loads
from bench.harness.oversized_requests import Oversized, oversized
from moesaic.protos.process.network import Address

CLIENT_TIMEOUT_S = 10  # after which a client leaves
LEFT = "left"
_STALL_S = 5
_FULL = connection_loads.REQUEST_BYTES
_SCORED = json.dumps({"prompt": [70] * 64, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 0}).encode()


@dataclass(frozen=True)
class Result:
    """The statuses that a trial's clients got, and how long that took."""

    statuses: Counter[str]
    seconds: float  # until the last refusal, or with none, until the last status


@dataclass(frozen=True)
class Trial:
    """One of the router's limits, and the load that tests it."""

    name: str
    limit: int
    prepare: Callable[[int], Callable[[], Result]]  # builds a load of that size, and returns a function that sends it
    is_one_request: bool = True  # so that past the limit it must be refused, and soon


def trials(http: Address, grpc: Address, context_tokens: int, max_requests: int) -> Iterator[Trial]:
    for kind in oversized(context_tokens):
        yield Trial(kind.name, kind.limit, partial(_prepare_request, http, kind))

    def load(run: Callable[[int], connection_loads.Outcome]) -> Callable[[int], Callable[[], Result]]:
        return lambda size: lambda: _result(run(size))

    yield Trial("bytes of a gzip body", _FULL, load(partial(connection_loads.gzip_bodies, http, 1)))
    yield Trial(
        "bytes of headers", connection_loads.HEADER_BYTES, load(partial(connection_loads.large_headers, http, 1))
    )
    yield Trial("chunks of a body", connection_loads.CHUNKS, load(partial(connection_loads.tiny_chunks, http, 1)))
    yield Trial("bytes of a gRPC message", _FULL, load(partial(connection_loads.grpc_messages, grpc, 1)))

    most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    crowds: list[tuple[str, int, Callable[[int], connection_loads.Outcome]]] = [
        (
            "stalled uploads of 8 MiB",
            connection_loads.FULL_BODIES,
            partial(connection_loads.stalled_uploads, http, wait_s=_STALL_S),
        ),
        (
            "gRPC messages of 8 MiB",
            connection_loads.GRPC_READERS,
            lambda count: connection_loads.grpc_messages(grpc, count, _FULL),
        ),
        ("unread replies of 4 MB", 4, lambda count: connection_loads.never_reading(http, count, _SCORED)),
        ("requests at once", max_requests, partial(connection_loads.burst, http)),
        ("silent connections", most_files // 20, partial(connection_loads.silent, http, wait_s=_STALL_S)),
    ]
    for name, limit, run in crowds:
        yield Trial(name, limit, load(run), is_one_request=False)


def is_refusal(status: str) -> bool:
    return status.startswith("4") or status in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")


def _result(outcome: connection_loads.Outcome) -> Result:
    refusals_s = [seconds for status, seconds in outcome.slowest_s.items() if is_refusal(status)]
    return Result(outcome.statuses, max(refusals_s or outcome.slowest_s.values()))


def _prepare_request(address: Address, kind: Oversized, size: int) -> Callable[[], Result]:
    return partial(_post, address, kind.path, kind.body(size))


def _post(address: Address, path: str, body: bytes) -> Result:
    started_s = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=CLIENT_TIMEOUT_S)) as connection:
        try:
            with contextlib.suppress(ConnectionError):  # a refusal may come before the body's end
                connection.request("POST", path, body)
            response = connection.getresponse()
            response.read()
            status = str(response.status)
        except TimeoutError:
            status = LEFT
    return Result(Counter([status]), time.monotonic() - started_s)
