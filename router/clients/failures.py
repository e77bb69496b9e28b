"""Reading a failed gRPC call, and trying each router in turn."""

import time
from dataclasses import dataclass
from typing import Any

import grpc

from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.router.clients.connection import RouterChannel, Routers
from moesaic.router.clients.options import REQUEST_ID_KEY
from moesaic.router.messages.grpc_status import from_status

_NO_CONNECTION = "failed to connect"
# A router that closes its port, or a proxy that has lost its router, can end a call so in place of UNAVAILABLE.
_RESET_SIGNS = ("RST_STREAM", "Stream removed")
_HANDOVER_S = 2.0  # how long a client retries when its routers fall silent, since a new one may be binding the port
_HANDOVER_PAUSE_S = 0.05


@dataclass(frozen=True)
class Failure:
    """How one call to one router has failed."""

    error: MoesaicError
    is_silent: bool  # no router has said why: the connection broke, or was never made
    was_sent: bool  # over a connection that had been made
    was_admitted: bool  # the router had sent its headers

    @classmethod
    def of(cls, failed_call: Any, address: str) -> "Failure":
        code = failed_call.code()
        details = failed_call.details() or ""
        trailers = tuple(failed_call.trailing_metadata() or ())
        # A passed deadline or a lost router leaves no trailers, but the id has come if the request was admitted.
        id_in_trailers = request_id_in(trailers)
        id_in_headers = request_id_in(failed_call.initial_metadata())
        is_reset = code == grpc.StatusCode.CANCELLED or any(sign in details for sign in _RESET_SIGNS)
        is_silent = not id_in_trailers and (code == grpc.StatusCode.UNAVAILABLE or is_reset)
        error = from_status(code, _explained(details, address), trailers)
        error.request_id = id_in_trailers or id_in_headers
        error.__cause__ = failed_call
        return cls(error, is_silent, not details.startswith(_NO_CONNECTION), bool(id_in_headers))

    @property
    def is_unavailable(self) -> bool:
        return self.is_silent or isinstance(self.error, UnavailableError)


class Round:
    """One try at each router, which begins with the client's current one."""

    def __init__(self, routers: Routers, first: RouterChannel | None = None) -> None:
        self.router = first or routers.current
        self._routers = routers
        self._failures: list[Failure] = []
        self._gives_up_s: float | None = None

    @property
    def error(self) -> MoesaicError:
        """Why the round has failed. An error that a router sent is preferred to a connection's error."""
        spoken = [failure.error for failure in self._failures if not failure.is_silent]
        if spoken or len(self._failures) == 1:
            return (spoken or [self._failures[0].error])[0]
        return UnavailableError("; ".join(str(failure.error) for failure in self._failures))

    def move_on(self, failure: Failure) -> bool:
        """Go to the next router, and return whether it is one that has not been tried."""
        self._failures.append(failure)
        self.router = self._routers.leave(self.router)
        return len(self._failures) < len(self._routers.channels) and not self._routers.is_closed

    def retry_or_raise(self, failed_call: Any) -> float:
        """After a failed unary call, go to the next router and return how long to wait. Raise if that cannot help."""
        failure = Failure.of(failed_call, self.router.address)
        if not failure.is_unavailable:
            raise failure.error
        return 0.0 if self.move_on(failure) else self.repeat_or_raise()

    def repeat_or_raise(self) -> float:
        """Once every router has failed: return how long to wait before they are tried again."""
        self._gives_up_s = self._gives_up_s or time.monotonic() + min(_HANDOVER_S, self._routers.resume_timeout_s)
        may_be_handover = self._routers.were_up and all(failure.is_silent for failure in self._failures)
        if not may_be_handover or self._routers.is_closed or time.monotonic() >= self._gives_up_s:
            self._routers.were_up = False
            raise self.error
        self._failures.clear()
        return _HANDOVER_PAUSE_S


def request_id_in(metadata: Any) -> str | None:
    return next((value for key, value in metadata or () if key == REQUEST_ID_KEY), None)


def _explained(details: str, address: str) -> str:
    if address.startswith(("http://", "https://")) or "Expected SETTINGS frame" in details:
        return f"{address} is not a gRPC address: give the HOST:PORT after 'gRPC on' in the output of 'serve'"
    if details.startswith(_NO_CONNECTION):
        return f"no cluster answers at {address} ({details.rpartition(': ')[2]}): is 'moesaic serve' running?"
    return details
