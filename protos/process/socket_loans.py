"""Passing a listening socket to another process on this machine, so that its port never closes.

Both processes then have the same socket, with one backlog. The port is free once the last of them has closed it.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import threading

_TIMEOUT_S = 2.0
_PEER = struct.Struct("iII")  # pid, uid, gid


class Lender:
    """Lends a socket to processes of this user that know the cluster's secret. Close it before the socket."""

    def __init__(self, listener: socket.socket, secret: str) -> None:
        self.name = f"moesaic-{secrets.token_hex(16)}"  # of an abstract Unix socket, which leaves no file behind
        self._listener = listener
        self._proof = _proof(self.name, secret)
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind(f"\0{self.name}")
        self._server.listen()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_lending, name="lend socket", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._server.shutdown(socket.SHUT_RDWR)  # which ends `accept`
        self._thread.join()
        self._server.close()

    def _keep_lending(self) -> None:
        while not self._closed.is_set():
            try:
                borrower, _ = self._server.accept()
            except OSError:  # it is closed, or the process has no files left
                self._closed.wait(0.1)
                continue
            with borrower, contextlib.suppress(OSError):
                borrower.settimeout(_TIMEOUT_S)
                if _is_same_user(borrower) and hmac.compare_digest(borrower.recv(len(self._proof)), self._proof):
                    socket.send_fds(borrower, [b"."], [self._listener.fileno()])


def borrow(lender: str, secret: str) -> socket.socket | None:
    """Return the socket that the lender of that name has, or None if it is gone, silent, or refuses."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(_TIMEOUT_S)
        link.connect(f"\0{lender}")
        if _is_same_user(link):
            link.send(_proof(lender, secret))
            for descriptor in socket.recv_fds(link, 1, 1)[1]:
                os.set_inheritable(descriptor, False)
                return socket.socket(fileno=descriptor)
    return None


def _proof(lender: str, secret: str) -> bytes:
    return hmac.digest(secret.encode(), lender.encode(), "sha256")


def _is_same_user(link: socket.socket) -> bool:
    _, uid, _ = _PEER.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return bool(uid == os.geteuid())
