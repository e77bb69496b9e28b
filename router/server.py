"""A running router: the core and its skins on an event loop of their own, behind plain blocking methods."""

import asyncio
import threading
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import uvloop

from moesaic.protos.admin_pb2 import StatusReply, WorkerStatus
from moesaic.protos.network import Address, is_loopback
from moesaic.protos.settings import RouterSettings
from moesaic.protos.version import __version__
from moesaic.router.core import Router
from moesaic.router.grpc_api import GrpcApi
from moesaic.router.http.server import HttpApi
from moesaic.router.metrics import kv_usage

Result = TypeVar("Result")


class RouterServer:
    def __init__(self, settings: RouterSettings, grpc_address: Address, http_address: Address) -> None:
        """Opens both ports. Requests get UNAVAILABLE until `load_tokenizer` and `add_worker` are done."""
        self._stop_requested = threading.Event()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="router", daemon=True).start()
        self._call(self._open(settings, grpc_address, http_address))
        self.grpc_address, self.http_address = self._grpc.address, self._http.address

    def load_tokenizer(self) -> None:
        self._call(self._router.load_tokenizer())

    def add_worker(self, worker_id: str, address: Address, prefix_cache: bool) -> None:
        self._call(self._router.workers.add(worker_id, address, prefix_cache))

    def await_stop(self, timeout_s: float) -> bool:
        """Whether a client has asked the cluster to stop."""
        return self._stop_requested.wait(timeout_s)

    def lost_workers(self) -> dict[str, str]:
        """The attention workers that can serve no more, each with the reason."""
        return self._router.workers.lost.copy()

    def show_workers(self, workers: Sequence[WorkerStatus]) -> None:
        """Set what `Admin.Status` lists, and the metrics of each worker."""
        self._router.metrics.measured.workers = workers

    def close(self) -> None:
        """Open streams end with UNAVAILABLE."""
        for part in (self._router, self._http, self._grpc):
            self._call(part.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _open(self, settings: RouterSettings, grpc_address: Address, http_address: Address) -> None:
        self._router = Router(settings, is_loopback(grpc_address.host))
        self._http = HttpApi(self._router, http_address)
        self._grpc = GrpcApi(
            self._router, grpc_address, self._http.address.port, self._status, self._stop_requested.set
        )
        await self._http.start()
        await self._grpc.start()

    def _status(self) -> StatusReply:
        router, load = self._router, self._router.workers.total_load()
        return StatusReply(
            ready=router.workers.ready,
            workers=router.metrics.measured.workers,
            model=router.settings.model,
            version=__version__,
            max_model_len=router.settings.max_model_len,
            requests_running=load.running,
            requests_waiting=load.waiting,
            kv_cache_usage=kv_usage(load),
            http_address=str(self._http.address),
        )
