"""A client's channels to its routers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from moesaic.protos.admin_pb2_grpc import AdminStub
from moesaic.protos.errors import AuthenticationError, InvalidRequestError, MoesaicError
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CLIENT_OPTIONS
from moesaic.protos.wording import excerpt

DEFAULT_ADDRESS = "127.0.0.1:50051"
"""The gRPC address of a cluster on this machine that has the default settings."""

UNARY_TIMEOUT_S = 30
RESUME_TIMEOUT_S = 60

# gRPC's own pauses between attempts to connect grow to minutes, in which a router's replacement would go unnoticed.
_QUICK_RECONNECTION = {"grpc.initial_reconnect_backoff_ms": 100, "grpc.max_reconnect_backoff_ms": 1000}
# A client with several routers detects a silent one sooner, since leaving one that was only slow costs little.
_SHORT_TIMEOUTS = {
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 4000,
    "grpc.http2.ping_timeout_ms": 4000,
    "grpc.min_reconnect_backoff_ms": 4000,  # which bounds a connection's set-up
}


class RouterChannel:
    """A channel to one address, with its stubs."""

    def __init__(self, address: str, channel: Any) -> None:
        self.address = address
        self.channel = channel
        self.inference = InferenceStub(channel)
        self.admin = AdminStub(channel)
        self.has_answered = False  # with a stream that can be resumed


class Routers:
    """The routers that a client knows. Calls go to one of them until it fails, and then to the next."""

    def __init__(self, channels: list[RouterChannel], resume_timeout_s: float) -> None:
        self.channels = channels
        self.current = channels[0]
        self.resume_timeout_s = resume_timeout_s
        self.is_closed = False
        self.were_up = False  # whether one has answered since the last call that found none

    def leave(self, failed: RouterChannel) -> RouterChannel:
        """Return the router after the one that has failed."""
        following = self.channels[(self.channels.index(failed) + 1) % len(self.channels)]
        if self.current is failed:
            self.current = following
        return following


class Connection:
    """What the blocking and the asyncio client share."""

    _grpc: Any  # the module that makes the channels

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        resume_timeout_s: float = RESUME_TIMEOUT_S,
    ) -> None:
        """`address` is a router's gRPC host and port. Give several routers of one cluster as a list, or with commas.

        `api_key` is needed if the cluster has keys. Without it, the one in the variable MOESAIC_API_KEY is sent. An
        empty one sends none.

        `tls` is True to trust the system's certificate authorities, or the path of a file of certificates to trust.

        A stream that loses its router is resumed at another. If none is up, it waits for at most `resume_timeout_s`.
        """
        addresses = _addresses(address)
        if not (isinstance(resume_timeout_s, int | float) and resume_timeout_s >= 0):
            raise InvalidRequestError(
                f"resume_timeout_s must be a number of at least 0, not {excerpt(resume_timeout_s)}"
            )
        self._metadata = _metadata(os.environ.get("MOESAIC_API_KEY") if api_key is None else api_key)
        options = dict(CLIENT_OPTIONS) | _QUICK_RECONNECTION | (_SHORT_TIMEOUTS if len(addresses) > 1 else {})
        if tls:
            channels = [self._grpc.secure_channel(one, _credentials(tls), [*options.items()]) for one in addresses]
        else:
            channels = [self._grpc.insecure_channel(one, [*options.items()]) for one in addresses]
        self._routers = Routers(list(map(RouterChannel, addresses, channels)), resume_timeout_s)

    @property
    def address(self) -> str:
        """The address to which the next call goes first."""
        return self._routers.current.address


def _addresses(given: str | Sequence[str]) -> list[str]:
    parts = given
    if isinstance(given, str):
        parts = [given] if given.startswith(("ipv4:", "ipv6:")) else given.split(",")  # gRPC's own lists have commas
    if not (isinstance(parts, Sequence) and parts and all(isinstance(one, str) and one.strip() for one in parts)):
        raise InvalidRequestError(f"the address must be HOST:PORT, or a list of those, not {excerpt(given)}")
    return list(dict.fromkeys(one.strip() for one in parts))


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or "").strip()
    if not key:
        return ()
    if not (key.isascii() and key.isprintable()):
        raise AuthenticationError("the API key has characters that no key may have")
    return (("authorization", f"Bearer {key}"),)


def _credentials(tls: bool | str | os.PathLike[str]) -> grpc.ChannelCredentials:
    try:
        return grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())
    except OSError as error:
        raise MoesaicError(f"cannot read the certificates in {tls}: {error.strerror}") from None
