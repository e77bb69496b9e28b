"""A running router: its core and its two APIs on an event loop of their own, behind plain blocking methods."""

import asyncio
import pickle
import threading
import time
from collections.abc import Collection, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.contracts.kv_blocks import kv_usage
from moesaic.protos.contracts.router_report import PortState, RouterInfo, RouterReport
from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings, Succession, Traffic
from moesaic.protos.errors import ConfigError, UnavailableError
from moesaic.protos.process.network import Address, is_loopback
from moesaic.protos.version import __version__
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.api.ports import Ports
from moesaic.router.core.request_path import Router
from moesaic.router.event_loop import RouterLoop
from moesaic.router.messages.grpc_status import CLUSTER_IS_STOPPING, ROUTER_IS_LEAVING

Result = TypeVar("Result")


class RouterServer:
    """A router as the controller sees it. Any thread may call its methods."""

    def __init__(
        self,
        settings: RouterSettings,
        grpc_address: Address,
        http_address: Address,
        succession: Succession | None = None,
    ) -> None:
        """Open both ports. Requests get UNAVAILABLE until `load_tokenizer` is done and a worker is in service."""
        self._heard_s = time.monotonic()
        self._in_service = frozenset[str]()
        self._leaving: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._loop = RouterLoop()
        threading.Thread(target=self._loop.run_forever, name="router", daemon=True).start()
        self._call(self._open(settings, grpc_address, http_address, succession or Succession()))
        self.grpc_address = self._ports.grpc.address
        self.http_address = self._ports.http.address

    @property
    def info(self) -> RouterInfo:
        loaded = frozenset(name for name, own in dict(self._catalog.deployments).items() if own.has_tokenizer)
        return RouterInfo(self.grpc_address, self.http_address, loaded, self._ports.lender.name)

    def load_tokenizer(self) -> None:
        """Load the tokenizer of the first deployment, which is the one in the router's settings."""
        self._call(self._catalog.deployments[self._catalog.first_id].load_tokenizer())

    def add_deployment(self, settings: DeploymentSettings) -> None:
        """Add a deployment and load its tokenizer. It gets requests once `set_traffic` gives it a share."""
        self._call(self._catalog.add(settings))

    def remove_deployment(self, deployment: str) -> None:
        self._call(self._catalog.remove(deployment))
        self._loop.call_soon_threadsafe(self._router.metrics.forget, deployment)

    def vocabulary(self, deployment: str) -> Vocabulary:
        if own := self._catalog.deployments.get(deployment):
            return own.preparer.vocabulary
        raise UnavailableError(f"this router does not have {deployment}")

    def set_traffic(self, traffic: Sequence[Traffic]) -> None:
        """List the deployments that have had requests, name by name and newest first. The first name is the default."""

        async def update() -> None:
            self._catalog.set_traffic(traffic)
            self._router.ready_may_have_changed.set()

        self._call(update())

    def set_workers(
        self,
        addresses: Mapping[str, Address],
        in_service: Collection[str],
        groups: Mapping[str, int] | None = None,
        owners: Mapping[str, str] | None = None,
    ) -> None:
        """Keep a stream to each of these attention workers, and send requests to those that are `in_service`.

        `groups` gives each worker's group, and `owners` its deployment.
        """

        async def update() -> None:
            self._in_service = frozenset(in_service)
            self._catalog.set_workers(addresses, in_service, groups or {}, owners or {})

        self._call(update())

    def hand_over(self, worker_ids: Collection[str]) -> None:
        """Move the open answers of these draining workers to others."""

        async def move() -> None:
            for deployment in self._catalog.deployments.values():
                deployment.assigner.hand_over(worker_ids)

        self._call(move())

    def show(self, status: StatusReply, answers: Mapping[int, str] | None = None) -> None:
        """Set the controller's part of `Admin.Status` and of the metrics, and then answer the orders that it shows."""
        self._router.metrics.measured.status = status
        for number, refusal in (answers or {}).items():
            self._loop.call_soon_threadsafe(self._orders.answer, number, refusal)

    def show_load(self, rows: list[list[float]]) -> None:
        self._router.metrics.measured.expert_rows = rows

    def show_config(self, yaml: str) -> None:
        self._ports.api.config_yaml = yaml

    def current_settings(self) -> RouterSettings:
        return self._router.settings

    def reload(self, settings: RouterSettings) -> str:
        """Use these settings, unless it has newer ones. Return which files it could not use; the keys always change."""
        return self._call(self._reload(settings))

    def reload_from_pieces(self, *pieces: bytes) -> str:
        """As `reload`, with the settings pickled."""
        return self.reload(pickle.loads(b"".join(pieces)))

    def open_ports(self) -> None:
        """Begin to take the ports over from the router that this one replaces. Reports show how far it is."""
        self._loop.call_soon_threadsafe(self._ports.open)

    def leave(self, timeout_s: float) -> None:
        """Leave the ports to its replacement, and close once the open requests have ended, or after `timeout_s`."""

        async def finish() -> None:
            await self._ports.leave(timeout_s)
            await self._close(ROUTER_IS_LEAVING)

        async def begin() -> None:
            self._leaving = self._leaving or asyncio.create_task(finish())

        self._call(begin())

    def poll(self, wait_s: float = 0, known: RouterReport | None = None) -> RouterReport:
        """Return a report after `wait_s`, or as soon as there is news since the `known` one."""
        return self._call(self._poll(wait_s, known))

    def drain(self, timeout_s: float) -> None:
        self._loop.call_soon_threadsafe(self._orders.confirm_stops)
        self._call(self._router.drain(timeout_s))

    def close(self) -> None:
        """Close both ports. Open streams end with UNAVAILABLE."""
        self._call(self._close(CLUSTER_IS_STOPPING))
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _open(self, settings: RouterSettings, grpc: Address, http: Address, succession: Succession) -> None:
        self._router = Router(settings, is_loopback(grpc.host))
        self._catalog = self._router.catalog
        self._router.metrics.status = self._status
        self._ports = Ports(self._router, grpc, http, succession, self._status)
        self._orders = self._ports.orders
        await self._ports.start(self._is_caught_up)

    async def _reload(self, settings: RouterSettings) -> str:
        if settings.version < self._router.settings.version:  # a late call of an earlier controller
            return ""
        problems = []
        try:
            self._router.reload(settings)
        except ConfigError as error:
            problems.append(str(error))
        try:
            await self._ports.reload(settings.tls)
        except ConfigError as error:
            problems.append(str(error))
        return "; ".join(problems)

    async def _close(self, reason: str) -> None:
        async def close() -> None:
            await self._router.close(reason)
            await self._ports.close()
            if self._router.spans:  # last, so that the requests that were just ended have theirs
                await asyncio.to_thread(self._router.spans.close)
            self._ports.enter(PortState.CLOSED)

        self._closing = self._closing or asyncio.create_task(close())
        await asyncio.shield(self._closing)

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
        pools = self._catalog.pools
        return RouterReport(
            orders=dict(self._orders.open),
            deployments={name: deployment.report() for name, deployment in self._catalog.deployments.items()},
            in_service=self._in_service,
            open_jobs={name: stream.dependent_jobs for pool in pools for name, stream in pool.streams.items()},
            troubles={name: loss.reason for pool in pools for name, loss in pool.losses.items()},
            ports=self._ports.state,
        )

    def _is_caught_up(self) -> bool:
        """Whether it has every deployment, and has reached each worker in service or found that it cannot."""
        try:
            self._catalog.check_complete()
        except UnavailableError:
            return False
        pools = self._catalog.pools
        return self._in_service <= {name for pool in pools for name in (*pool.serving, *pool.losses)}

    def _status(self) -> StatusReply:
        router = self._router
        load = router.total_load()
        default = router.default_deployment.settings
        status = StatusReply(
            ready=router.ready,
            draining=router.is_draining,
            model=default.name,
            quantization=default.quantization,
            version=__version__,
            max_model_len=default.max_model_len,
            requests_running=load.running,
            requests_waiting=load.waiting,
            kv_cache_usage=kv_usage(load),
            http_address=str(self._ports.http.address),
        )
        status.MergeFrom(router.metrics.measured.status)
        for own in status.deployments:
            if deployment := router.deployments.get(own.id):
                load = deployment.total_load()
                own.ready = bool(deployment.workers.serving)
                own.requests_running = load.running
                own.requests_waiting = load.waiting
                own.kv_cache_usage = kv_usage(load)
                own.usage.CopyFrom(router.metrics.usage_of(own.id))
        status.controller.silent_s = time.monotonic() - self._heard_s
        return status
