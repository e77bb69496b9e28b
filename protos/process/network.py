"""Addresses and listening sockets."""

import ipaddress
import os
import socket
from typing import NamedTuple

from moesaic.protos.errors import ConfigError

# Moesaic's own traffic never leaves the cluster, so a proxy set for downloads must not capture it.
CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1))
# For a call to a worker. A shared connection would carry over the last call's back-off, or a socket that was cut off.
OWN_CONNECTION_OPTIONS = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))
# Pings keep a quiet stream open through NATs, and end one whose router has vanished.
CLIENT_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),  # no limit
)
# With port reuse, which is gRPC's default, two servers would share a port in silence.
SERVER_OPTIONS = (("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 64 << 20))

_BACKLOG = 65535  # the kernel lowers it to net.core.somaxconn

SECRET_KEY = "x-moesaic-secret"  # in the metadata of a router's stream to a worker


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """The reverse of `str`."""
        host, _, port = text.rpartition(":")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a server on that host."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def listen(address: Address, purpose: str) -> socket.socket:
    """Open a listening socket. Port 0 picks a free one. `::` takes IPv4 too, as it does in gRPC."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        resolved = socket.getaddrinfo(*address, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(resolved, family=family, backlog=_BACKLOG, dualstack_ipv6=resolved[0] == "::")
    except ValueError:
        raise ConfigError(f"cannot listen on {address} ({purpose}): this machine has no IPv6") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"cannot listen on {address} ({purpose}): {reason}") from None
