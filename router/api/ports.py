"""A router's two ports, from taking them over from another router to handing them on to the next."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.contracts.router_report import PortState
from moesaic.protos.contracts.settings import Succession, TlsSettings
from moesaic.protos.errors import ConfigError
from moesaic.protos.process.network import Address, listen
from moesaic.protos.process.socket_loans import Lender, borrow
from moesaic.router.api.grpc.admin_queue import AdminQueue
from moesaic.router.api.grpc.server import GrpcServer
from moesaic.router.api.grpc.services import GrpcApi
from moesaic.router.api.http.certificate import Certificate
from moesaic.router.api.http_server import HttpApi
from moesaic.router.core.request_path import Router

_CATCH_UP_TIMEOUT_S = 30.0  # after this, a new router accepts connections even if it lacks models or workers
_READ_TIMEOUT_S = 5.0
_CHECK_S = 0.02
_EAGER_BINDING_S = 5.0
_EAGER_CHECK_S = 0.001  # gRPC connections are refused from when the earlier router lets go until this one notices


class Ports:
    """The servers on both ports. The HTTP socket passes from router to router. The gRPC port is bound again."""

    def __init__(
        self,
        router: Router,
        grpc_address: Address,
        http_address: Address,
        succession: Succession,
        status: Callable[[], StatusReply],
    ) -> None:
        self.state = PortState.WAITING
        self.orders = AdminQueue()
        self._router = router
        self._waits = succession.waits
        self._opening: asyncio.Task[None] | None = None
        settings = router.settings
        certificate = Certificate.read(settings.tls) if settings.tls else None
        borrowed = next(filter(None, (borrow(name, settings.secret) for name in succession.lenders)), None)
        self._has_borrowed = bool(borrowed)
        listener = borrowed or listen(http_address, "router.http_port")
        self.http = HttpApi(router, listener, http_address.host, certificate, status)
        self.api = GrpcApi(router, self.http.address.port, status, self.orders)
        self.grpc = GrpcServer(router, grpc_address, certificate, self.api)
        if not succession.waits:
            self.grpc.bind()
        self.lender = Lender(listener, settings.secret)

    async def start(self, is_caught_up: Callable[[], bool]) -> None:
        """Start both servers. On a borrowed socket, accept connections once the router has its models and workers."""
        self._is_caught_up = is_caught_up
        await self.http.start()
        if self._waits:
            return
        await self.grpc.start()
        self.enter(PortState.OPEN)
        if self._has_borrowed:
            self._opening = asyncio.create_task(self._accept_once_caught_up())
        else:
            self.http.accept()

    def open(self) -> None:
        """Stop waiting: accept HTTP connections, and bind the gRPC port as soon as it is free."""
        if self.state is PortState.WAITING and not self._opening:
            self._opening = asyncio.create_task(self._take_over())

    async def reload(self, tls: TlsSettings | None) -> None:
        """Apply the new connection limit and certificate. Open connections keep the certificate that they have."""
        self.http.resize(self._router.settings.max_requests)
        if tls:
            try:
                certificate = await asyncio.wait_for(asyncio.to_thread(Certificate.read, tls), _READ_TIMEOUT_S)
            except TimeoutError:
                raise ConfigError(f"cannot read {tls.certificate} within {_READ_TIMEOUT_S:g} s") from None
            self.http.use(certificate)
            self.grpc.use(certificate)

    async def leave(self, timeout_s: float) -> None:
        """Take no more connections, and serve those that are open until they are done."""
        if self._opening:
            self._opening.cancel()
        self.enter(PortState.LEAVING)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await asyncio.gather(self.http.leave(), self.grpc.leave())

    async def close(self) -> None:
        if self._opening:
            self._opening.cancel()
        self.lender.close()
        await self.http.close()
        await self.grpc.close()

    def enter(self, state: PortState) -> None:
        self.state = state
        self._router.ready_may_have_changed.set()  # which wakes the controller's poll

    async def _accept_once_caught_up(self) -> None:
        deadline_s = time.monotonic() + _CATCH_UP_TIMEOUT_S
        while time.monotonic() < deadline_s:
            if self._is_caught_up() or self._router.is_draining:
                break
            await asyncio.sleep(_CHECK_S)
        self.http.accept()

    async def _take_over(self) -> None:
        await self._accept_once_caught_up()
        self.enter(PortState.OPENING)
        eager_until_s = time.monotonic() + _EAGER_BINDING_S
        while True:
            try:
                self.grpc.bind()
                break
            except ConfigError:
                await asyncio.sleep(_EAGER_CHECK_S if time.monotonic() < eager_until_s else _CHECK_S)
        await self.grpc.start()
        self.enter(PortState.OPEN)
