"""Memory that workers on one host share.

A segment has no name: it is passed over a Unix socket, which has no file either. No lock is shared. So whichever
process is killed, nothing is left behind and nobody is left waiting.
"""

import fcntl
import functools
import hmac
import mmap
import os
import secrets
import socket
import weakref
from pathlib import Path

import torch

from moesaic.workers.exchange.protocol.wire import LinkError, Wire


@functools.cache
def host_identity() -> str:
    """Equal in two processes if one can reach the other's Unix sockets: the same boot, and the same network."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/net").readlink())


class Segment:
    """A piece of shared memory. It takes pages only as they are touched."""

    def __init__(self, size_bytes: int) -> None:
        self.descriptor = os.memfd_create("moesaic-link", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size_bytes)
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # shrinking would crash those who map it
        self.memory = torch.frombuffer(mmap.mmap(self.descriptor, 0), dtype=torch.uint8)


def offer_unix_socket(wire: Wire, timeout_s: float) -> None:
    """Move the wire to a socket that can carry descriptors."""
    name = f"\0moesaic-{secrets.token_hex()}"
    token = secrets.token_hex().encode()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(timeout_s)
        listener.bind(name)
        listener.listen()
        wire.send_note(socket=name, token=token.decode())
        connection, _ = listener.accept()
    wire.move_to(connection)
    if not hmac.compare_digest(connection.recv(len(token)), token):  # any local user can see the socket's name
        raise LinkError("another process answered in its place")


def join_unix_socket(wire: Wire) -> None:
    note = wire.receive_note()
    connection = socket.socket(socket.AF_UNIX)
    wire.move_to(connection)
    connection.connect(note["socket"])
    connection.sendall(note["token"].encode())
