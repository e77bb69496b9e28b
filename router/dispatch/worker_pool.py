"""The attention workers that a router knows, and its streams to them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Generic

from moesaic.protos.process.back_off import BackOff
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Load, Report
from moesaic.router.dispatch.worker_stream import AnySink, Loss, WorkerStream

logger = logging.getLogger(__name__)


class WorkerPool(Generic[AnySink]):
    """A lost stream is opened again for as long as the controller lists its worker, which may wake or be reachable."""

    def __init__(
        self,
        timeout_s: float,
        secret: str,
        on_report: Callable[[Report], None],
        on_loss: Callable[[list[AnySink], Loss], None],
    ) -> None:
        """`on_loss` gets the jobs that a worker will not finish."""
        self.changed = asyncio.Event()  # for one listener, who clears it
        self.streams: dict[str, WorkerStream[AnySink]] = {}  # those that have answered
        self.troubles: dict[str, Loss] = {}  # of the listed workers that cannot serve
        self._timeout_s, self._secret = timeout_s, secret
        self._on_report, self._on_loss = on_report, on_loss
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._in_service: Collection[str] = ()

    @property
    def serving(self) -> dict[str, WorkerStream[AnySink]]:
        """The workers that take new jobs."""
        return {name: own for name, own in self.streams.items() if name in self._in_service and not own.stranded}

    def total_load(self) -> Load:
        loads = [own.load for name, own in self.streams.items() if name in self._in_service or own.load.running]
        sums = {name: sum(getattr(load, name) for load in loads) for name in Load.DESCRIPTOR.fields_by_name}
        sums["queued_s"] = max((load.queued_s for load in loads), default=0)
        return Load(**sums)

    def update(self, addresses: Mapping[str, Address], in_service: Collection[str]) -> None:
        """The others are on standby, or draining."""
        if addresses.keys() != self._keepers.keys() or in_service != self._in_service:
            self.changed.set()
        self._in_service = in_service
        for name in self._keepers.keys() - addresses.keys():
            self._keepers.pop(name).cancel()
        for name in addresses.keys() - self._keepers.keys():
            self._keepers[name] = asyncio.create_task(self._keep(name, addresses[name]))

    async def close(self) -> None:
        keepers = list(self._keepers.values())
        self.update({}, ())
        await asyncio.gather(*keepers, return_exceptions=True)

    async def _keep(self, name: str, address: Address) -> None:
        back_off = BackOff(first_s=0.1, longest_s=2.0)

        def on_report(report: Report) -> None:
            if report.stranded:
                reason = f"attention worker {name} cannot serve: {report.stranded}"
                self._lose(stream, Loss(reason, dead=tuple(report.dead_experts)))
            elif self.troubles.pop(name, None) or name not in self.streams:
                self.changed.set()
            self.streams[name] = stream
            back_off.reset()
            self._on_report(report)

        try:
            while True:
                stream = WorkerStream[AnySink](name, address, self._timeout_s, self._secret, on_report)
                loss = Loss(f"attention worker {name} was removed")
                try:
                    loss = await stream.run()
                except Exception as bug:
                    logger.exception("The stream to %s has failed", name)
                    loss = Loss(f"the stream to attention worker {name} failed: {bug}")
                finally:
                    self.streams.pop(name, None)
                    self._lose(stream, loss)
                await asyncio.sleep(back_off.next_pause_s())
        finally:
            self.troubles.pop(name, None)

    def _lose(self, stream: WorkerStream[AnySink], loss: Loss) -> None:
        sinks = stream.take_back(loss.dead)
        if sinks or stream.id not in self.troubles:
            self.troubles[stream.id] = loss
            self.changed.set()
            self._on_loss(sinks, loss)
