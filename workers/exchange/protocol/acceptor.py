"""A listening socket that gives each connection a wire and a thread."""

import contextlib
import socket
import threading
from collections.abc import Callable

from moesaic.protos.process.network import Address, listen
from moesaic.workers.exchange.protocol.wire import Wire


class Acceptor:
    """It listens on a free port, from its construction until `close`. The wires belong to `serve`."""

    def __init__(self, host: str, purpose: str, handshake_s: float, serve: Callable[[Wire], None]) -> None:
        self._is_closed = False
        self._listener = listen(Address(host, 0), purpose)
        self.address = Address(host, self._listener.getsockname()[1])
        threading.Thread(target=self._accept, args=(handshake_s, serve), name="accept links", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, handshake_s: float, serve: Callable[[Wire], None]) -> None:
        with self._listener:
            while not self._is_closed:
                with contextlib.suppress(OSError):
                    wire = Wire(self._listener.accept()[0], handshake_s)
                    threading.Thread(target=serve, args=(wire,), name="link", daemon=True).start()
