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
from moesaic.router.prompts.builder import PreparedPrompt

# A shared connection would carry over the last stream's back-off, or a socket to a peer that was cut off.
_OPTIONS = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))


class JobOwner(Protocol):
    """What a job belongs to, and what receives its progress."""

    def advance(self, progress: Progress) -> None:
        """Take the job's progress. It must not wait, so that no client can hold up the stream."""

    def note_lost_step(self, dead_workers: Collection[str]) -> None:
        """Record that the job was in a step that was cut short, and which workers died in that step, if any."""


Owner = TypeVar("Owner", bound=JobOwner)


class Loss(NamedTuple):
    """Why a worker's jobs were cut short."""

    reason: str
    is_permanent: bool = False  # whether a replacement would fail too
    dead: tuple[str, ...] = ()  # the workers known to have died of something that a job may have caused


class WorkerStream(Generic[Owner]):
    """One connection to one attention worker, with the jobs that are open on it. It is not reused after a loss."""

    def __init__(
        self, worker_id: str, address: Address, timeout_s: float, secret: str, on_report: Callable[[Report], None]
    ) -> None:
        """`on_report` is called when the report's progress has been passed on."""
        self.id = worker_id
        self.load = Load()
        self.stranded = ""  # why the worker cannot serve, if it cannot
        self._address = address
        self._timeout_s = timeout_s
        self._secret = secret
        self._on_report = on_report
        self._has_vocabulary = False
        self._on_spans: Callable[[Iterable[Span]], None] | None = None
        self._outbox = Outbox()
        self._job_ids = itertools.count(1)
        self._owners: dict[int, Owner] = {}
        self._jobs_in_step: Collection[int] = ()  # by id
        self._silence = SilenceTimer(timeout_s)
        self._steps_read = 0  # and not yet acknowledged

    @property
    def open_jobs(self) -> int:
        return len(self._owners)

    def start(self, prompt: PreparedPrompt, job: Job, owner: Owner) -> int:
        """Send a job for `prompt`. It is given a new id, which is returned."""
        job.id = next(self._job_ids)
        self._owners[job.id] = owner
        self._outbox.start(prompt, job)
        return job.id

    def send_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Send the vocabulary, unless the worker has it. It must come before any job with a grammar."""
        if not self._has_vocabulary:
            self._outbox.put(Command(vocabulary=vocabulary))
            self._has_vocabulary = True

    def trace(self, steps: int, on_spans: Callable[[Iterable[Span]], None] | None) -> None:
        self._on_spans = on_spans
        self._outbox.put(Command(trace_steps=steps))

    def cancel(self, job_id: int) -> None:
        """Cancel a job, unless it has ended."""
        if self._owners.pop(job_id, None):
            self._outbox.cancel(job_id)

    def cancel_all(self, dead: Collection[str] = ()) -> list[Owner]:
        """Cancel every open job, and return their owners. Those that were in the step are told which workers died."""
        for job_id in self._jobs_in_step:
            if job_id in self._owners:
                self._owners[job_id].note_lost_step(dead)
        self._jobs_in_step = ()
        owners = list(self._owners.values())
        for job_id in list(self._owners):
            self.cancel(job_id)
        return owners

    async def run(self) -> Loss:
        """Carry commands and reports until the worker is lost, and return what happened."""
        async with grpc.aio.insecure_channel(str(self._address), _OPTIONS) as channel:
            call = AttentionWorkerStub(channel).Run(metadata=[(SECRET_KEY, self._secret)])
            writer = asyncio.create_task(self._write(call))
            endings = [asyncio.create_task(self._read(call)), asyncio.create_task(self._watch_for_silence())]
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
        """Whether the worker is gone. A stream also breaks on a network reset, or if the worker finds the router
        frozen.
        """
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
                return Loss(reason, is_permanent=True) if report.is_lasting else Loss(reason, dead=(self.id,))
            self._handle_report(report)
        return Loss(f"attention worker {self.id} was lost: it ended its stream")

    async def _watch_for_silence(self) -> Loss:
        while not self._silence.has_expired:
            await asyncio.sleep(self._silence.tick_s)
            self._silence.tick()
            self._outbox.put(Command(steps_read=0))
        return Loss(f"attention worker {self.id} was lost: it was silent for {self._timeout_s:g} s")

    def _handle_report(self, report: Report) -> None:
        self._silence.hear()
        self.load = report.load
        self.stranded = report.stranded
        if report.HasField("step"):
            self._steps_read += 1
            if self._steps_read == MAX_UNREAD_STEPS // 4:
                self._outbox.put(Command(steps_read=self._steps_read))
                self._steps_read = 0
        if report.HasField("at_work"):
            self._jobs_in_step = report.at_work.job_ids
            if report.at_work.wants_receipt:
                self._outbox.put(Command(receipt=Empty()))
        if self._on_spans and report.spans:
            self._on_spans(report.spans)
        for progress in report.progress:
            if owner := self._owners.get(progress.job_id):
                if progress.finish_reason or progress.error:
                    del self._owners[progress.job_id]
                owner.advance(progress)
        self._on_report(report)
