"""The attention worker's loop: take commands, then plan, run and commit a step, then report."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.settings import MAX_UNREAD_STEPS
from moesaic.protos.worker_pb2 import Command, Job, Load, Progress, Report, Step
from moesaic.workers.attention.scheduler import Scheduler
from moesaic.workers.attention.sequence import Chunk, Sequence

logger = logging.getLogger(__name__)


class Runner(Protocol):
    def run(self, chunks: list[Chunk]) -> list[Progress]:
        """For each chunk, what came of its logits: log-probabilities, a token or an error."""


class Session:
    """One router's jobs, and the reports on their way to it."""

    def __init__(self) -> None:
        self.reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self.sequences: dict[int, Sequence] = {}
        self.unread_steps = 0

    @property
    def is_behind(self) -> bool:
        return bool(self.sequences) and self.unread_steps >= MAX_UNREAD_STEPS

    def acknowledge(self, steps: int) -> None:
        self.unread_steps -= steps


@dataclass
class _Origin:
    session: Session
    job_id: int
    arrived_s: float | None  # None once its admission has been reported


class Engine:
    """Other threads only post to the inbox and read `load`; all state belongs to the engine's own thread."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._sessions: set[Session] = set()
        self._origins: dict[Sequence, _Origin] = {}
        self.failure: str | None = None
        self._ended = threading.Event()

    def start(self, scheduler: Scheduler, runner: Runner) -> None:
        """Apart from construction, because the runner's links need `fail` first."""
        self._scheduler = scheduler
        self.load = self._measure_load()
        threading.Thread(target=self._loop, args=(runner,), name="engine", daemon=True).start()

    def open(self) -> Session:
        session = Session()
        self._inbox.put(lambda: self._sessions.add(session))
        return session

    def submit(self, session: Session, command: Command) -> None:
        if command.HasField("start"):
            arrived_s = time.monotonic()
            self._inbox.put(lambda: self._start(session, command.start, arrived_s))
        elif command.HasField("cancel"):
            self._inbox.put(lambda: self._drop(session, command.cancel))
        else:
            self._inbox.put(lambda: session.acknowledge(command.steps_read))

    def leave(self, session: Session) -> None:
        """Drop all of a session's jobs."""

        def leave() -> None:
            self._sessions.discard(session)
            for job_id in list(session.sequences):
                self._drop(session, job_id)

        self._inbox.put(leave)

    def fail(self, reason: str) -> None:
        """End every job, and take no more."""

        def fail() -> None:
            raise UnavailableError(reason)

        self._inbox.put(fail)

    def close(self) -> None:
        self.fail("the attention worker is stopping")
        self._ended.wait()

    def _loop(self, runner: Runner) -> None:
        try:
            while True:
                self._take_commands()
                self._step(runner)
        except MoesaicError as error:
            self.failure = str(error)
        except Exception as error:
            logger.exception("The engine has failed")
            self.failure = f"{type(error).__name__}: {error}"
        for session in self._sessions:
            session.reports.put(Report(failure=self.failure))
        self._ended.set()

    def _take_commands(self) -> None:
        if not self._origins:
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        while any(session.is_behind for session in self._sessions):
            self._inbox.get()()

    def _start(self, session: Session, job: Job, arrived_s: float) -> None:
        if session not in self._sessions:
            return
        sequence = Sequence(job)
        if not self._scheduler.can_ever_fit(sequence):  # routers check this too, but it would block the queue
            error = f"{sequence.max_length} tokens can never fit this worker's KV cache"
            session.reports.put(Report(progress=[Progress(job_id=job.id, error=error)], load=self.load))
            return
        session.sequences[job.id] = sequence
        self._origins[sequence] = _Origin(session, job.id, arrived_s)
        self._scheduler.add(sequence)

    def _drop(self, session: Session, job_id: int) -> None:
        if sequence := session.sequences.pop(job_id, None):  # a cancel may cross the job's last report
            del self._origins[sequence]
            self._scheduler.remove(sequence)

    def _step(self, runner: Runner) -> None:
        plan = self._scheduler.plan()
        reports = {session: Report() for session in self._sessions}
        if plan.chunks:
            self.load = self._measure_load()
            started_s = time.monotonic()
            for chunk, progress in zip(plan.chunks, runner.run(plan.chunks), strict=True):
                session = self._origins[chunk.sequence].session
                reports[session].progress.append(self._commit(chunk, progress, started_s))
            tokens = sum(chunk.end - chunk.start for chunk in plan.chunks)
            step = Step(tokens=tokens, token_budget=self._scheduler.max_batch_tokens, preemptions=plan.preemptions)
            for session, report in reports.items():
                report.step.CopyFrom(step)
                session.unread_steps += 1
        self.load = self._measure_load()
        for session, report in reports.items():
            report.load.CopyFrom(self.load)
            session.reports.put(report)

    def _commit(self, chunk: Chunk, progress: Progress, started_s: float) -> Progress:
        sequence, origin = chunk.sequence, self._origins[chunk.sequence]
        progress.job_id = origin.job_id
        progress.position = chunk.end
        if origin.arrived_s is not None:
            progress.admission.queued_s = started_s - origin.arrived_s
            progress.admission.cached_tokens = chunk.start
            origin.arrived_s = None
        self._scheduler.commit(chunk, progress.token_id if progress.HasField("token_id") else None)
        if finish_reason := sequence.finish_reason:
            progress.finish_reason = finish_reason
        if finish_reason or progress.error:
            self._drop(origin.session, origin.job_id)
        return progress

    def _measure_load(self) -> Load:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            used_blocks=pool.total - pool.free,
            total_blocks=pool.total,
        )
