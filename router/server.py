"""A running router: its core and its two APIs on an event loop of their own, behind plain blocking methods."""

import asyncio
import threading
import time
from collections.abc import Collection, Coroutine, Mapping
from typing import Any, TypeVar

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.contracts.checkpoint_files import unchanged_small_files
from moesaic.protos.contracts.kv_blocks import kv_usage
from moesaic.protos.contracts.router_report import RouterInfo, RouterReport
from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.process.network import Address, is_loopback
from moesaic.protos.version import __version__
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.api.grpc.admin_queue import AdminQueue
from moesaic.router.api.grpc.server import GrpcServer
from moesaic.router.api.grpc.services import GrpcApi
from moesaic.router.api.http_server import HttpApi
from moesaic.router.core.request_path import Router
from moesaic.router.event_loop import RouterLoop

Result = TypeVar("Result")


class RouterServer:
    """A router as the controller sees it. Any thread may call its methods."""

    def __init__(self, settings: RouterSettings, grpc_address: Address, http_address: Address) -> None:
        """Open both ports. Requests get UNAVAILABLE until `load_tokenizer` is done and a worker is in service."""
        self._heard_s = time.monotonic()
        self._in_service = frozenset[str]()
        self._loop = RouterLoop()
        threading.Thread(target=self._loop.run_forever, name="router", daemon=True).start()
        self._call(self._open(settings, grpc_address, http_address))
        self.grpc_address = self._grpc.address
        self.http_address = self._http.address
        self.info = RouterInfo(self.grpc_address, self.http_address, has_tokenizer=False)

    def load_tokenizer(self) -> None:
        with unchanged_small_files(self._deployment.settings.folder, self._deployment.settings.digests):
            self._call(self._deployment.load_tokenizer())
        self.info = RouterInfo(self.grpc_address, self.http_address, has_tokenizer=True)

    def vocabulary(self) -> Vocabulary:
        return self._deployment.preparer.vocabulary

    def set_workers(
        self, addresses: Mapping[str, Address], in_service: Collection[str], groups: Mapping[str, int] | None = None
    ) -> None:
        """Keep a stream to each of these attention workers, and send requests to those that are `in_service`.

        `groups` gives each worker's group.
        """

        async def update() -> None:
            self._in_service = frozenset(in_service)
            self._deployment.set_workers(addresses, in_service, groups or {})

        self._call(update())

    def show(self, status: StatusReply, answers: Mapping[int, str] | None = None) -> None:
        """Set the controller's part of `Admin.Status` and of the metrics, and then answer the orders that it shows."""
        self._router.metrics.measured.status = status
        for number, refusal in (answers or {}).items():
            self._loop.call_soon_threadsafe(self._orders.answer, number, refusal)

    def show_load(self, rows: list[list[float]]) -> None:
        self._router.metrics.measured.expert_rows = rows

    def poll(self, wait_s: float = 0, known: RouterReport | None = None) -> RouterReport:
        """Return a report after `wait_s`, or as soon as there is news since the `known` one."""
        return self._call(self._poll(wait_s, known))

    def drain(self, timeout_s: float) -> None:
        self._loop.call_soon_threadsafe(self._orders.confirm_stops)
        self._call(self._router.drain(timeout_s))

    def close(self) -> None:
        """Close both ports. Open streams end with UNAVAILABLE."""
        for part in (self._router, self._http, self._grpc):
            self._call(part.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        if self._router.spans:  # last, so that the requests that were just ended have theirs
            self._router.spans.close()

    def _call(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _open(self, settings: RouterSettings, grpc_address: Address, http_address: Address) -> None:
        self._router = Router(settings, is_loopback(grpc_address.host))
        self._deployment = self._router.default_deployment
        self._http = HttpApi(self._router, http_address, self._status)
        self._orders = AdminQueue()
        api = GrpcApi(self._router, self._http.address.port, self._status, self._orders)
        self._grpc = GrpcServer(self._router, grpc_address, api)
        await self._http.start()
        await self._grpc.start()

    async def _poll(self, wait_s: float, known: RouterReport | None) -> RouterReport:
        self._heard_s = time.monotonic()
        if wait_s and not self._report().has_news(known):
            self._orders.arrived.clear()
            events = self._orders.arrived, self._router.ready_may_have_changed
            waits = [asyncio.create_task(event.wait()) for event in events]
            await asyncio.wait(waits, timeout=wait_s, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        return self._report()

    def _report(self) -> RouterReport:
        metrics = self._router.metrics
        workers = self._deployment.workers
        return RouterReport(
            orders=dict(self._orders.open),
            offered=metrics.offered,
            finished=metrics.finished,
            load=self._router.total_load(),
            in_service=self._in_service,
            open_jobs={name: stream.open_jobs for name, stream in workers.streams.items()},
            troubles={name: loss.reason for name, loss in workers.losses.items()},
        )

    def _status(self) -> StatusReply:
        router = self._router
        load = router.total_load()
        status = StatusReply(
            ready=router.ready,
            draining=router.is_draining,
            model=self._deployment.settings.name,
            quantization=self._deployment.settings.quantization,
            version=__version__,
            max_model_len=self._deployment.settings.max_model_len,
            requests_running=load.running,
            requests_waiting=load.waiting,
            kv_cache_usage=kv_usage(load),
            http_address=str(self._http.address),
        )
        status.MergeFrom(router.metrics.measured.status)
        status.controller.silent_s = time.monotonic() - self._heard_s
        return status
