"""A client's channel to a router, and the errors that come over it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from moesaic.protos.admin_pb2_grpc import AdminStub
from moesaic.protos.errors import AuthenticationError, MoesaicError
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CLIENT_OPTIONS
from moesaic.router.clients.options import REQUEST_ID_KEY
from moesaic.router.messages.grpc_status import from_status

DEFAULT_ADDRESS = "127.0.0.1:50051"
"""The gRPC address of a cluster on this machine that has the default settings."""

UNARY_TIMEOUT_S = 30


class Connection:
    """A channel to a router, with its stubs."""

    _grpc: Any  # the module that makes the channel

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: bool | str | os.PathLike[str] = False
    ) -> None:
        """`address` is the router's gRPC host and port. `api_key` is needed if the cluster has keys.

        Without an `api_key`, the one in the variable MOESAIC_API_KEY is sent. An empty one sends none.

        `tls` is True to trust the system's certificate authorities, or the path of a file of certificates to trust.
        """
        self._address = address
        self._metadata = _metadata(os.environ.get("MOESAIC_API_KEY") if api_key is None else api_key)
        if tls:
            self._channel = self._grpc.secure_channel(address, _credentials(tls), CLIENT_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, CLIENT_OPTIONS)
        self._inference = InferenceStub(self._channel)
        self._admin = AdminStub(self._channel)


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


@contextlib.contextmanager
def typed_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        status: Any = error
        details = status.details()
        if address.startswith(("http://", "https://")) or "Expected SETTINGS frame" in details:
            details = f"{address} is not a gRPC address: give the HOST:PORT after 'gRPC on' in the output of 'serve'"
        elif details.startswith("failed to connect"):
            details = f"no cluster answers at {address} ({details.rpartition(': ')[2]}): is 'moesaic serve' running?"
        trailers = tuple(status.trailing_metadata() or ())
        typed = from_status(status.code(), details, trailers)
        # A passed deadline or a lost router leaves no trailers, but the id has come if the request was admitted.
        typed.request_id = request_id_in(trailers) or request_id_in(status.initial_metadata())
        raise typed from error


def request_id_in(metadata: Any) -> str | None:
    return next((value for key, value in metadata or () if key == REQUEST_ID_KEY), None)
