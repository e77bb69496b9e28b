"""The attention worker's loop: take commands, then plan, run and commit a step, then report."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.logs import log_event
from moesaic.protos.settings import MAX_UNREAD_STEPS
from moesaic.protos.worker_pb2 import Command, Load, Progress, Report, Step
from moesaic.workers.attention.constraints import Grammars
from moesaic.workers.attention.scheduler import Scheduler
from moesaic.workers.attention.sequence import Chunk, Sequence
from moesaic.workers.timeline import Timeline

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
        self.steps_to_trace = 0
        self.grammars: Grammars | None = None  # belongs to the thread that submits

    @property
    def is_behind(self) -> bool:
        return bool(self.sequences) and self.unread_steps >= MAX_UNREAD_STEPS

    def trace(self, steps: int) -> None:
        self.steps_to_trace = steps

    def acknowledge(self, steps: int) -> None:
        self.unread_steps -= steps


@dataclass
class _Origin:
    session: Session
    job_id: int
    request_id: str
    arrived_s: float | None  # None once its admission has been reported


class Engine:
    """Other threads only post to the inbox and read `load`; all state belongs to the engine's own thread."""

    def __init__(self, timeline: Timeline | None = None) -> None:
        self._timeline = timeline or Timeline("")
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
        """A grammar is compiled on the calling thread, so that no step waits for it."""
        if command.HasField("start"):
            job, arrived_s = command.start, time.monotonic()
            constraint = session.grammars.start(job.grammar) if job.grammar and session.grammars else None
            sequence = Sequence(job, arrived_s, constraint)
            self._inbox.put(lambda: self._start(sequence, _Origin(session, job.id, job.request_id, arrived_s)))
        elif command.HasField("vocabulary"):
            session.grammars = Grammars(command.vocabulary)
        elif command.HasField("trace_steps"):
            self._inbox.put(lambda: session.trace(command.trace_steps))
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

    def _start(self, sequence: Sequence, origin: _Origin) -> None:
        session = origin.session
        if session not in self._sessions:
            return
        if not self._scheduler.can_ever_fit(sequence):  # routers check this too, but it would block the queue
            error = f"{sequence.max_length} tokens can never fit this worker's KV cache"
            session.reports.put(Report(progress=[Progress(job_id=origin.job_id, error=error)], load=self.load))
            return
        session.sequences[origin.job_id] = sequence
        self._origins[sequence] = origin
        self._scheduler.add(sequence)

    def _drop(self, session: Session, job_id: int, outcome: str = "cancelled") -> None:
        if sequence := session.sequences.pop(job_id, None):  # a cancel may cross the job's last report
            request_id, made = self._origins.pop(sequence).request_id, len(sequence.tokens) - sequence.prompt_length
            self._scheduler.remove(sequence)
            log_event(logger, "job ended", request_id=request_id, choice=sequence.choice, outcome=outcome, tokens=made)

    def _step(self, runner: Runner) -> None:
        plan = self._scheduler.plan()
        reports = {session: Report() for session in self._sessions}
        if plan.chunks:
            self.load = self._measure_load()
            self._timeline.is_on = any(session.steps_to_trace for session in self._sessions)
            started_s = time.monotonic()
            for chunk, progress in zip(plan.chunks, runner.run(plan.chunks), strict=True):
                session = self._origins[chunk.sequence].session
                reports[session].progress.append(self._commit(chunk, progress, started_s))
            tokens = sum(chunk.end - chunk.start for chunk in plan.chunks)
            step = Step(tokens=tokens, token_budget=self._scheduler.max_batch_tokens, preemptions=plan.preemptions)
            spans = self._timeline.take()
            for session, report in reports.items():
                report.step.CopyFrom(step)
                session.unread_steps += 1
                if session.steps_to_trace:
                    report.spans.extend(spans)
                    session.steps_to_trace -= 1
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
        constraint = sequence.constraint
        if constraint and progress.HasField("token_id") and not constraint.consume_token(progress.token_id):
            progress.error = f"the schema could not be enforced: {constraint.get_error().splitlines()[0]}"
        self._scheduler.commit(chunk, progress.token_id if progress.HasField("token_id") else None)
        if finish_reason := sequence.finish_reason:
            progress.finish_reason = finish_reason
        if finish_reason or progress.error:
            self._drop(origin.session, origin.job_id, "error" if progress.error else "finished")
        return progress

    def _measure_load(self) -> Load:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            used_blocks=pool.total - pool.free,
            total_blocks=pool.total,
        )
