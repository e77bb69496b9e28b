"""The router's one gRPC stream to one attention worker."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Generic, NamedTuple, Protocol, TypeVar

import grpc

from moesaic.protos.contracts.settings import MAX_UNREAD_STEPS
from moesaic.protos.process.network import CHANNEL_OPTIONS, SECRET_KEY, Address
from moesaic.protos.process.silence import SilenceTimer, heartbeat_interval_s
from moesaic.protos.worker_pb2 import Command, Empty, Job, Load, Progress, Report, Span, Vocabulary
from moesaic.protos.worker_pb2_grpc import AttentionWorkerStub
from moesaic.router.dispatch.outbox import Outbox
from moesaic.router.prompts.builder import Prompt

# A shared connection would carry over the last stream's back-off, or a socket to a peer that was cut off.
_OPTIONS = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))


class Sink(Protocol):
    def advance(self, progress: Progress) -> None:
        """It must not wait, so that no client holds up the stream."""

    def note_lost_step(self, dead_workers: Collection[str]) -> None:
        """Its job was in a step that was cut short, and in which these workers died, if any did."""


AnySink = TypeVar("AnySink", bound=Sink)


class Loss(NamedTuple):
    """Why a worker's jobs were cut short."""

    reason: str
    is_lasting: bool = False  # a replacement would fail too
    dead: tuple[str, ...] = ()  # the workers known to have died of something that a job may have caused


class WorkerStream(Generic[AnySink]):
    def __init__(
        self, worker_id: str, address: Address, timeout_s: float, secret: str, on_report: Callable[[Report], None]
    ) -> None:
        """`on_report` is called when the report's progress has been passed on."""
        self.id = worker_id
        self.load = Load()
        self.stranded = ""
        self._address = address
        self._timeout_s = timeout_s
        self._secret = secret
        self._on_report = on_report
        self._knows_vocabulary = False
        self._on_spans: Callable[[Iterable[Span]], None] | None = None
        self._outbox = Outbox()
        self._job_ids = itertools.count(1)
        self._sinks: dict[int, AnySink] = {}
        self._at_work: Collection[int] = ()  # the ids of the jobs in the worker's step
        self._silence = SilenceTimer(timeout_s)
        self._steps_read = 0  # and not yet acknowledged

    @property
    def open_jobs(self) -> int:
        return len(self._sinks)

    def start(self, prompt: Prompt, job: Job, sink: AnySink) -> int:
        """Send a job for `prompt`. It is given a new id, which is returned."""
        job.id = next(self._job_ids)
        self._sinks[job.id] = sink
        self._outbox.start(prompt, job)
        return job.id

    def teach(self, vocabulary: Vocabulary) -> None:
        """Comes before a job with a grammar."""
        if not self._knows_vocabulary:
            self._outbox.put(Command(vocabulary=vocabulary))
            self._knows_vocabulary = True

    def trace(self, steps: int, on_spans: Callable[[Iterable[Span]], None] | None) -> None:
        self._on_spans = on_spans
        self._outbox.put(Command(trace_steps=steps))

    def cancel(self, job_id: int) -> None:
        """Does nothing if the job has ended."""
        if self._sinks.pop(job_id, None):
            self._outbox.cancel(job_id)

    def take_back(self, dead: Collection[str] = ()) -> list[AnySink]:
        """Cancel every open job, and return their sinks. Those that were in the step are told who is `dead`."""
        for job_id in self._at_work:
            if job_id in self._sinks:
                self._sinks[job_id].note_lost_step(dead)
        self._at_work = ()
        sinks = list(self._sinks.values())
        for job_id in list(self._sinks):
            self.cancel(job_id)
        return sinks

    async def run(self) -> Loss:
        """Carry commands and reports until the worker is lost, and return what happened."""
        async with grpc.aio.insecure_channel(str(self._address), _OPTIONS) as channel:
            call = AttentionWorkerStub(channel).Run(metadata=[(SECRET_KEY, self._secret)])
            writer = asyncio.create_task(self._write(call))
            endings = [asyncio.create_task(self._read(call)), asyncio.create_task(self._watch())]
            try:
                loss = await next(asyncio.as_completed(endings))
            except grpc.aio.AioRpcError as error:
                self.stranded = f"attention worker {self.id} was lost: {error.details()}"  # so it gets no more jobs
                loss = Loss(self.stranded, dead=(self.id,) if await self._has_died() else ())
            finally:
                for task in (writer, *endings):
                    task.cancel()
        return loss

    async def _has_died(self) -> bool:
        """A stream also breaks when the network resets it, or when the worker gives up on a frozen router."""
        async with grpc.aio.insecure_channel(str(self._address), _OPTIONS) as channel:
            try:
                await AttentionWorkerStub(channel).Probe(Empty(), timeout=heartbeat_interval_s(self._timeout_s))
            except grpc.aio.AioRpcError as error:
                return error.code() == grpc.StatusCode.UNAVAILABLE
        return False

    async def _write(self, call: "grpc.aio.StreamStreamCall[Command, Report]") -> None:
        try:
            while True:
                await call.write(await self._outbox.take())
        except (grpc.RpcError, asyncio.InvalidStateError):
            return  # the reader learns why

    async def _read(self, call: "grpc.aio.StreamStreamCall[Command, Report]") -> Loss:
        async for report in call:
            if report.failure:
                reason = f"attention worker {self.id} cannot serve: {report.failure}"
                return Loss(reason, is_lasting=True) if report.is_lasting else Loss(reason, dead=(self.id,))
            self._take(report)
        return Loss(f"attention worker {self.id} was lost: it ended its stream")

    async def _watch(self) -> Loss:
        while not self._silence.has_expired:
            await asyncio.sleep(self._silence.tick_s)
            self._silence.tick()
            self._outbox.put(Command(steps_read=0))
        return Loss(f"attention worker {self.id} was lost: it was silent for {self._timeout_s:g} s")

    def _take(self, report: Report) -> None:
        self._silence.hear()
        self.load, self.stranded = report.load, report.stranded
        if report.HasField("step"):
            self._steps_read += 1
            if self._steps_read == MAX_UNREAD_STEPS // 4:
                self._outbox.put(Command(steps_read=self._steps_read))
                self._steps_read = 0
        if report.HasField("at_work"):
            self._at_work = report.at_work.job_ids
            if report.at_work.wants_receipt:
                self._outbox.put(Command(receipt=Empty()))
        if self._on_spans and report.spans:
            self._on_spans(report.spans)
        for progress in report.progress:
            if sink := self._sinks.get(progress.job_id):
                if progress.finish_reason or progress.error:
                    del self._sinks[progress.job_id]
                sink.advance(progress)
        self._on_report(report)
