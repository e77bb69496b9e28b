"""Keeping the HTTP ports of the routers on the controller's own node open while those routers are down."""

import asyncio
import socket

from moesaic.protos.process.socket_loans import Lender, borrow


class HeldPorts:
    """Duplicates of routers' listening sockets. Connections wait in their backlogs until a new router accepts them."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[Lender, socket.socket]] = {}  # by the router's name

    def lenders(self, router: str) -> list[str]:
        return [self._held[router][0].name] if router in self._held else []

    async def hold(self, router: str, lender: str, secret: str) -> None:
        if listener := await asyncio.to_thread(borrow, lender, secret):
            self.release(router)
            self._held[router] = Lender(listener, secret), listener

    def release(self, router: str) -> None:
        for part in self._held.pop(router, ()):
            part.close()

    def release_all(self) -> None:
        for router in list(self._held):
            self.release(router)
