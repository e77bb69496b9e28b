"""The router's one gRPC stream to one attention worker."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import grpc

from moesaic.protos.contracts.settings import MAX_UNREAD_STEPS, RouterSettings
from moesaic.protos.process.network import OWN_CONNECTION_OPTIONS, SECRET_KEY, Address
from moesaic.protos.process.silence import SilenceTimer
from moesaic.protos.worker_pb2 import Command, Empty, Job, Load, Report, Span, Vocabulary
from moesaic.protos.worker_pb2_grpc import AttentionWorkerStub
from moesaic.router.dispatch.answer import Answer
from moesaic.router.dispatch.outbox import Outbox
from moesaic.router.scheduling.learned import Offer
from moesaic.router.scheduling.worker_speed import WorkerSpeed


class Loss(NamedTuple):
    """Why a worker's jobs were cut short."""

    reason: str
    is_permanent: bool = False  # whether a replacement would fail too
    dead: tuple[str, ...] = ()  # the workers known to have died of something that a job may have caused
    group: int | None = None  # of the attention worker


class WorkerStream:
    """One connection to one attention worker, with the jobs that are open on it. It is not reused after a loss."""

    def __init__(
        self, worker_id: str, address: Address, settings: RouterSettings, on_report: Callable[[Report], None]
    ) -> None:
        """`on_report` is called for each report, after its progress has reached the answers."""
        self.id = worker_id
        self.load = Load()
        self.stranded = ""  # why the worker cannot serve, if it cannot
        self.address = address
        self.sibling_address: Address | None = None  # at which it takes other workers' orders, if it does
        self.last_asked_s = 0.0  # when it was last asked to help with another worker's job
        self.orders: dict[Answer, int] = {}  # of a prefill worker: the tokens that each answer may wait for
        self._speed = WorkerSpeed()
        self._is_measured = False  # whether a policy has asked for its speed
        self._secret = settings.secret
        self._on_report = on_report
        self._has_vocabulary = False
        self._on_spans: Callable[[Iterable[Span]], None] | None = None
        self._outbox = Outbox()
        self._job_ids = itertools.count(1)
        self._answers: dict[int, Answer] = {}
        self._handed_over: list[Answer] = []
        self._jobs_in_step: Collection[int] = ()  # by id
        self._silence = SilenceTimer(settings.peer_timeout_s)
        self._steps_read = 0  # and not yet acknowledged

    @property
    def open_jobs(self) -> int:
        return len(self._answers)

    @property
    def dependent_jobs(self) -> int:
        """The open jobs, and those on other workers that may still be getting their blocks from this one."""
        self._handed_over = [
            answer for answer in self._handed_over if answer.interrupted_for_s and not answer.has_ended
        ]
        return self.open_jobs + len(self._handed_over) + len(self.orders)

    @property
    def can_help(self) -> bool:
        return bool(self.sibling_address) and not (
            self._answers or self.orders or self.load.running or self.load.waiting
        )

    def offer(self, uncached_tokens: int) -> Offer:
        self._is_measured = True
        return Offer(self._speed, uncached_tokens, self.load.running, self.load.waiting)

    def hand_over(self) -> list[Answer]:
        """Cancel every open job, and return their answers for other workers to take."""
        answers = self.cancel_all()
        self._handed_over += answers
        return answers

    def start(self, answer: Answer, vocabulary: Callable[[], Vocabulary], fields: Job) -> None:
        """Send the answer's job, with those fields. The first job with a grammar is preceded by the vocabulary."""
        if answer.prompt.grammar and not self._has_vocabulary:
            self._outbox.put(Command(vocabulary=vocabulary()))
            self._has_vocabulary = True
        job_id = next(self._job_ids)
        self._answers[job_id] = answer
        job = answer.start(job_id, lambda: self.cancel(job_id))
        handicap_s = job.handicap_s + fields.handicap_s
        job.MergeFrom(fields)
        job.handicap_s = handicap_s
        self._outbox.start(answer.prompt, job)

    def trace(self, steps: int, on_spans: Callable[[Iterable[Span]], None] | None) -> None:
        self._on_spans = on_spans
        self._outbox.put(Command(trace_steps=steps))

    def cancel(self, job_id: int) -> None:
        """Cancel a job, unless it has ended."""
        if self._answers.pop(job_id, None):
            self._outbox.cancel(job_id)

    def cancel_all(self, dead: Collection[str] = ()) -> list[Answer]:
        """Cancel every open job, and return their answers. Those that were in the step are told which workers died."""
        for job_id in self._jobs_in_step:
            if job_id in self._answers:
                self._answers[job_id].note_lost_step(dead)
        self._jobs_in_step = ()
        answers = list(self._answers.values())
        for job_id in list(self._answers):
            self.cancel(job_id)
        return answers

    async def run(self) -> Loss:
        """Carry commands and reports until the worker is lost, and return what happened."""
        async with grpc.aio.insecure_channel(str(self.address), OWN_CONNECTION_OPTIONS) as channel:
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
        """Whether the worker is gone. A stream also breaks on a network reset, or after the router was frozen."""
        async with grpc.aio.insecure_channel(str(self.address), OWN_CONNECTION_OPTIONS) as channel:
            try:
                await AttentionWorkerStub(channel).Probe(Empty(), timeout=self._silence.tick_s)
            except grpc.aio.AioRpcError as error:
                return error.code() == grpc.StatusCode.UNAVAILABLE
        return False

    async def _write(self, call: "grpc.aio.StreamStreamCall[Command, Report]") -> None:
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader learns why
            while True:
                await call.write(await self._outbox.take())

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
            self._outbox.put(Command(ping_s=time.monotonic()) if self._is_measured else Command(steps_read=0))
        return Loss(f"attention worker {self.id} was lost: it was silent for {self._silence.limit_s:g} s")

    def _handle_report(self, report: Report) -> None:
        self._silence.hear()
        self.load = report.load
        self.stranded = report.stranded
        if report.sibling_port:
            self.sibling_address = Address(self.address.host, report.sibling_port)
        if report.echo_s:
            self._speed.note_round_trip(time.monotonic() - report.echo_s)
        if report.HasField("step"):
            if self._is_measured:
                step = report.step
                self._speed.note_step(step.tokens, report.load.running, step.seconds, step.token_budget)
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
            if answer := self._answers.get(progress.job_id):
                if progress.finish_reason or progress.error:
                    del self._answers[progress.job_id]
                answer.advance(progress)
        self._on_report(report)
