"""Addresses and listening sockets."""

import ipaddress
import os
import socket
from typing import NamedTuple

from moesaic.protos.errors import ConfigError

# Moesaic's own traffic never leaves the cluster, so a proxy set for downloads must not capture it.
CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1))
# With port reuse, which is gRPC's default, two servers would share a port in silence.
SERVER_OPTIONS = (("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 64 << 20))

_BACKLOG = 4096

SECRET_KEY = "x-moesaic-secret"  # in the metadata of a router's stream to a worker


class Address(NamedTuple):
    host: str
    port: int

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
    """Open a listening socket. Port 0 picks a free one."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        resolved = socket.getaddrinfo(*address, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(resolved, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"cannot listen on {address} ({purpose}): {reason}") from None
