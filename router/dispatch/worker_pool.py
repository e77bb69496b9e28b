"""The attention workers that a router knows, and its streams to them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping

from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.process.back_off import BackOff
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Load, Report
from moesaic.router.dispatch.answer import Answer
from moesaic.router.dispatch.worker_stream import Loss, WorkerStream

logger = logging.getLogger(__name__)


class WorkerPool:
    """The attention workers of one deployment, with a stream to each.

    A lost stream is opened again for as long as the controller lists its worker, which may wake up or become reachable.
    """

    def __init__(
        self,
        settings: RouterSettings,
        on_report: Callable[[Report], None],
        on_loss: Callable[[list[Answer], Loss], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_loss` gets the answers that a worker will not finish. `on_change` is told when `serving` may change."""
        self.streams: dict[str, WorkerStream] = {}  # those that have answered
        self.losses: dict[str, Loss] = {}  # for each listed worker that cannot serve, the reason
        self.groups: Mapping[str, int] = {}  # of the workers, by id
        self._settings = settings
        self._on_report = on_report
        self._on_loss = on_loss
        self._on_change = on_change
        self._connection_tasks: dict[str, asyncio.Task[None]] = {}
        self._in_service: Collection[str] = ()

    @property
    def serving(self) -> dict[str, WorkerStream]:
        """The workers that take new jobs."""
        return {s.id: s for s in self.streams.values() if s.id in self._in_service and not s.stranded}

    def total_load(self) -> Load:
        loads = [s.load for s in self.streams.values() if s.id in self._in_service or s.load.running]
        sums = {name: sum(getattr(load, name) for load in loads) for name in Load.DESCRIPTOR.fields_by_name}
        sums["queued_s"] = max((load.queued_s for load in loads), default=0)
        return Load(**sums)

    def update(self, addresses: Mapping[str, Address], in_service: Collection[str], groups: Mapping[str, int]) -> None:
        """Set the list of workers. Those that are not `in_service` are on standby or draining, and get no new jobs."""
        if addresses.keys() != self._connection_tasks.keys() or in_service != self._in_service:
            self._on_change()
        self._in_service = in_service
        self.groups = groups
        for name in self._connection_tasks.keys() - addresses.keys():
            self._connection_tasks.pop(name).cancel()
        for name in addresses.keys() - self._connection_tasks.keys():
            self._connection_tasks[name] = asyncio.create_task(self._stay_connected(name, addresses[name]))

    async def close(self) -> None:
        tasks = list(self._connection_tasks.values())
        self.update({}, (), {})
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _stay_connected(self, name: str, address: Address) -> None:
        back_off = BackOff(first_s=0.1, longest_s=2.0)
        group = self.groups.get(name)

        def on_report(report: Report) -> None:
            if report.stranded:
                reason = f"attention worker {name} cannot serve: {report.stranded}"
                self._lose(stream, Loss(reason, dead=tuple(report.dead_experts), group=group))
            elif self.losses.pop(name, None) or name not in self.streams:
                self._on_change()
            self.streams[name] = stream
            back_off.reset()
            self._on_report(report)

        try:
            while True:
                stream = WorkerStream(name, address, self._settings, on_report)
                loss = Loss(f"attention worker {name} was removed")
                try:
                    loss = await stream.run()
                except Exception as bug:
                    logger.exception("The stream to %s has failed", name)
                    loss = Loss(f"the stream to attention worker {name} failed: {bug}")
                finally:
                    self.streams.pop(name, None)
                    self._lose(stream, loss._replace(group=group))
                await asyncio.sleep(back_off.next_pause_s())
        finally:
            self.losses.pop(name, None)

    def _lose(self, stream: WorkerStream, loss: Loss) -> None:
        answers = stream.cancel_all(loss.dead)
        if answers or stream.id not in self.losses:
            self.losses[stream.id] = loss
            self._on_change()
            self._on_loss(answers, loss)
