"""Accepts HTTP connections while there is room for them. The others wait in the kernel's queue.

The event loop's own server takes one connection in each turn of the loop, which is too slow for a burst, and takes them
until the process has no files left.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable

from moesaic.router.api.http.connection import Connection
from moesaic.router.api.http.connection_table import ConnectionTable, Phase

logger = logging.getLogger(__name__)

_TICK_S = 0.05
_IDLE_TICK_S = 5.0  # with no connection, there is no timeout to watch
_MAX_ACCEPTS_PER_TURN = 16


class Acceptor:
    """Accepts connections on the listening socket once told to, and advances the connection table's clock."""

    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        table: ConnectionTable,
        new_connection: Callable[[], Connection],
    ) -> None:
        self._listener = listener
        self.tls = tls
        self._is_accepting = False
        self._table = table
        self._new_connection = new_connection
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._tick()

    def accept(self) -> None:
        self._is_accepting = True
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def stop_accepting(self) -> None:
        """The socket stays open, and other processes that have it take the connections."""
        self._is_accepting = False
        self._loop.remove_reader(self._listener.fileno())

    def close(self) -> None:
        self._timer.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _tick(self) -> None:
        self._is_idle = self._table.is_empty
        self._timer: asyncio.TimerHandle = self._loop.call_later(_IDLE_TICK_S if self._is_idle else _TICK_S, self._tick)
        self._table.advance(_TICK_S)
        if self._is_accepting:
            self.accept()

    def _accept(self) -> None:
        if self._is_idle:
            self._is_idle = False
            self._timer.cancel()
            self._timer = self._loop.call_later(_TICK_S, self._tick)
        for _ in range(_MAX_ACCEPTS_PER_TURN):
            if not self._table.can_take_another():
                self._pause_until_next_tick()
                return
            try:
                client, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                logger.debug("Cannot accept an HTTP connection: %s", error)
                self._pause_until_next_tick()
                return
            self._table.make_room()
            connection = self._new_connection()
            self._table.enter(connection, Phase.HEADERS)
            connection.opening = self._loop.create_task(self._open(connection, client))

    def _pause_until_next_tick(self) -> None:
        self._loop.remove_reader(self._listener.fileno())

    async def _open(self, connection: Connection, client: socket.socket) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(lambda: connection, client, ssl=self.tls)
        except OSError:  # the client has left, or does not speak TLS
            self._table.remove(connection)
        finally:
            connection.opening = None
