"""The attention worker's loop: take commands, then plan, run and commit a step, then report."""

import contextlib
import functools
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from moesaic.protos.errors import InvalidRequestError, MoesaicError, StrandedError, UnavailableError
from moesaic.protos.process.logs import log_event
from moesaic.protos.worker_pb2 import Command, Job, Load, Progress, Report, Step
from moesaic.workers.attention.grammars.compiler import Grammars
from moesaic.workers.attention.grammars.masks import Masks
from moesaic.workers.attention.meanwhile import Meanwhile
from moesaic.workers.attention.progress import fill_progress
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.shared_prompt import SharedPrompt
from moesaic.workers.attention.scheduling.step import Chunk, ChunkOutput, ExpertsDiedError, Runner, StepPlan
from moesaic.workers.attention.session import Session
from moesaic.workers.attention.speculation.speculator import Speculator
from moesaic.workers.exchange.timeline import Timeline

logger = logging.getLogger(__name__)


@dataclass
class _Origin:
    """Where a sequence came from, and so where its progress goes."""

    session: Session
    job_id: int
    arrived_s: float | None  # None once its admission has been reported


class Engine:
    """Runs the jobs of all routers, one step after another, on a thread of its own.

    All state belongs to that thread, which lends it to `Meanwhile` during a step. Other threads only post to the inbox
    and call `heartbeat`.
    """

    def __init__(self, timeline: Timeline | None = None, max_jobs: int = sys.maxsize) -> None:
        self.system_fingerprint = ""
        self.jobs_submitted = 0  # a counter by which other code notices that a job has arrived
        self._max_jobs = max_jobs
        self._timeline = timeline or Timeline("")
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._sessions: set[Session] = set()
        self._origins: dict[Sequence, _Origin] = {}
        self._advanced: dict[Sequence, int] = {}  # how many tokens the last step has given each that goes on
        self._last_report: Report | None = None
        self._stranded = ""
        self._step_started_s: float | None = None
        self._is_idle = False  # whether the last plan was empty, as the next will be until something is posted
        self._masks = Masks(self._inbox.put, self._fail_grammar)
        self._meanwhile = Meanwhile()
        self._ended = threading.Event()

    @property
    def failure(self) -> str:
        return self._last_report.failure if self._last_report else ""

    @property
    def stalled_s(self) -> float:
        """How long the current step has been in one layer."""
        started_s = self._step_started_s
        return time.monotonic() - max(started_s, self._timeline.moved_s) if started_s else 0.0

    def start(
        self,
        scheduler: Scheduler,
        runner: Runner,
        before_step: Callable[[], None] = lambda: None,
        after_step: Callable[[int, float], None] = lambda tokens, seconds: None,
        speculator: Speculator | None = None,
    ) -> None:
        """Start the loop. It is separate from construction, because the runner's links need `wake` first.

        `before_step` raises `StrandedError` while no step can run. `after_step` is called for an empty plan too.
        """
        self._scheduler = scheduler
        self._runner = runner
        self._before_step = before_step
        self._after_step = after_step
        self._speculator = speculator
        self.load = self._measure_load()
        threading.Thread(target=self._loop, name="engine", daemon=True).start()

    def heartbeat(self) -> Report:
        return self._last_report or Report(load=self.load, stranded=self._stranded)

    def post(self, work: Callable[[], None]) -> None:
        """Have the engine's thread do the work between two steps."""
        self._inbox.put(work)

    def post_pass(self, work: Callable[[], None]) -> None:
        """As `post`, for work that runs the model, so that `stalled_s` covers it."""

        def run() -> None:
            self._step_started_s = time.monotonic()
            work()
            self._step_started_s = None

        self._inbox.put(run)

    def wake(self) -> None:
        self._inbox.put(lambda: None)

    def on_launch(self) -> None:
        """For the runner to call once a step is under way."""
        self._meanwhile.launch()

    def promise_next(self) -> StepPlan | None:
        """For the runner to call after `on_launch`, if it could start the next step. See `Scheduler.promise_next`."""
        self._meanwhile.await_work()
        return self._scheduler.promise_next()

    def open(self, is_paced: bool = True) -> Session:
        session = Session(is_paced)
        self._inbox.put(lambda: self._sessions.add(session))
        return session

    def submit(self, session: Session, command: Command) -> None:
        """Hand a router's command to the engine. It must not block: its thread also hears the router's heartbeats."""
        if command.HasField("start"):
            self._submit_jobs(session, command.start)
        elif command.HasField("vocabulary"):
            session.grammars = Grammars(command.vocabulary)
        elif command.HasField("trace_steps"):
            self._inbox.put(lambda: session.trace(command.trace_steps))
        elif command.HasField("cancel"):
            self._inbox.put(lambda: self._drop(session, command.cancel.job_ids))
        elif command.HasField("receipt"):
            session.receipt.set()
        elif command.HasField("ping_s"):
            session.reports.put(Report(load=self.load, stranded=self._stranded, echo_s=command.ping_s))
        elif command.steps_read:
            self._inbox.put(lambda: session.acknowledge(command.steps_read))

    def leave(self, session: Session) -> None:
        """Drop all of a session's jobs."""

        def leave() -> None:
            self._sessions.discard(session)
            self._drop(session, list(session.sequences))

        session.note_leaving()
        self._inbox.put(leave)

    def refuse(self, sequence: Sequence, progress: Progress) -> None:
        """End one job with that error. Only work that was posted may call it."""
        origin = self._origins[sequence]
        self._drop(origin.session, [origin.job_id], "error")
        self._report_error(origin, progress)

    def fail(self, reason: str) -> None:
        """End every job, and take no more."""

        def fail() -> None:
            raise UnavailableError(reason)

        self._inbox.put(fail)

    def close(self) -> None:
        self.fail("the attention worker is stopping")
        self._ended.wait()

    def _submit_jobs(self, session: Session, first: Job) -> None:
        self.jobs_submitted += 1
        session.last_grammar = first.grammar or session.last_grammar
        prompt = SharedPrompt(first, session.last_grammar if first.has_last_grammar or first.grammar else "")
        arrived_s = time.monotonic()
        for job in (first, *first.siblings):
            origin = _Origin(session, job.id, arrived_s)
            self._inbox.put(functools.partial(self._start, Sequence(job, arrived_s, prompt), origin))

    def _loop(self) -> None:
        try:
            while True:
                self._take_commands()
                try:
                    self._before_step()
                    self._stranded = ""
                    self._step()
                except StrandedError as error:
                    self._hand_back(str(error), error.names if isinstance(error, ExpertsDiedError) else [])
        except MoesaicError as error:
            self._last_report = Report(failure=str(error), is_lasting=True)
        except Exception as error:
            logger.exception("The engine has failed")
            self._last_report = Report(failure=f"{type(error).__name__}: {error}")
        self._meanwhile.close()
        for session in self._sessions:
            session.reports.put(self._last_report)
        self._ended.set()

    def _hand_back(self, reason: str, dead_experts: list[str]) -> None:
        """Drop every job, and tell the routers to run them elsewhere."""
        self._meanwhile.send_reports()
        for session in self._sessions:
            self._drop(session, list(session.sequences), "handed back")
        if self._step_started_s:
            self._step_started_s = None
            self.wake()
        self.load = self._measure_load()
        for session in self._sessions:
            session.reports.put(Report(load=self.load, stranded=reason, dead_experts=dead_experts))
        self._stranded = reason  # last, or a heartbeat could report this before `dead_experts` is known

    def _take_commands(self) -> None:
        if not self._origins or self._is_idle:
            self._await_command()
        with contextlib.suppress(queue.Empty):
            while wait_s := self._masks.worth_waiting_s():
                self._await_command(wait_s)
        self._masks.stop_waiting()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        while any(session.is_behind for session in self._sessions):
            self._await_command()

    def _await_command(self, timeout_s: float | None = None) -> None:
        self._meanwhile.send_reports()
        self._inbox.get(timeout=timeout_s)()

    def _start(self, sequence: Sequence, origin: _Origin) -> None:
        session = origin.session
        if session not in self._sessions:
            return
        if not self._scheduler.can_ever_fit(sequence):  # routers check this too, but it would block the queue
            refusal = Progress(error=f"{sequence.max_length} tokens can never fit this worker's KV cache")
        elif len(self._origins) >= self._max_jobs and not sequence.is_resumed:
            refusal = Progress(error="the worker's queue is full: try again later", is_overloaded=True)
        else:
            session.sequences[origin.job_id] = sequence
            self._origins[sequence] = origin
            self._scheduler.add(sequence)
            return
        self._report_error(origin, refusal)

    def _report_error(self, origin: _Origin, progress: Progress) -> None:
        progress.job_id = origin.job_id
        self._meanwhile.send_reports()  # which may have the job's last token
        origin.session.reports.put(Report(progress=[progress], load=self.load, stranded=self._stranded))

    def _fail_grammar(self, sequence: Sequence, error: InvalidRequestError) -> None:
        self.refuse(sequence, Progress(error=str(error), is_invalid=True))

    def _drop(self, session: Session, job_ids: Iterable[int], outcome: str = "cancelled") -> None:
        for job_id in filter(session.sequences.__contains__, job_ids):  # a cancel may cross the job's last report
            sequence = session.sequences.pop(job_id)
            del self._origins[sequence]
            fields = {"request_id": sequence.request_id, "choice": sequence.choice}
            self._scheduler.remove(sequence)
            self._masks.forget(sequence)
            session.at_work.discard(job_id)
            log_event(logger, "job ended", **fields, outcome=outcome, tokens=len(sequence.output))

    def _step(self) -> None:
        plan = self._scheduler.plan()
        reports = {session: Report() for session in self._sessions}
        self.load = self._measure_load()
        self._is_idle = not plan.chunks
        running = self._scheduler.running
        awaiting = [sequence for sequence in running.values() if sequence.awaits_mask]
        at_work = [running[chunk.sequence_id] for chunk in plan.chunks] + awaiting
        # If this worker dies, what a router thinks of a resumed job depends on the order of tokens and announcements.
        keeps_order = any(sequence.is_resumed for sequence in at_work)
        if keeps_order:
            self._meanwhile.send_reports()
        self._announce(at_work)
        for sequence in awaiting:
            origin = self._origins[sequence]
            assert origin.session.grammars
            self._masks.start(sequence, origin.session.grammars, (origin.session, sequence.request_id))
        step_s = self._run(plan, reports) if plan.chunks else 0.0
        self.load = self._measure_load()
        for report in reports.values():
            report.load.CopyFrom(self.load)
        drafts_slowly = self._speculator and self._speculator.drafter.runs_model
        self._meanwhile.report(reports, may_wait=bool(plan.chunks) and not (keeps_order or drafts_slowly))
        self._prepare_next()
        self._after_step(len(plan.token_ids), step_s)

    def _run(self, plan: StepPlan, reports: dict[Session, Report]) -> float:
        """Run a plan and commit its outputs. Returns how long the runner took."""
        self._timeline.is_on = any(session.steps_to_trace for session in self._sessions)
        self._step_started_s = started_s = time.monotonic()
        self._meanwhile.begin_step(lambda: self._scheduler.plan_ahead(plan))
        try:
            outputs = self._runner.run(plan)
        finally:
            self._meanwhile.end_step()
        step_s = time.monotonic() - started_s
        if self._speculator:
            self._speculator.follow(plan, outputs, step_s)
        self._step_started_s = None
        for chunk, output in zip(plan.chunks, outputs, strict=True):
            self._commit(chunk, output, plan.masks.get(chunk.sequence_id), started_s, reports)
        budget = self._scheduler.max_batch_tokens
        step = Step(tokens=len(plan.token_ids), token_budget=budget, preemptions=plan.preemptions, seconds=step_s)
        spans = self._timeline.take()
        for session, report in reports.items():
            session.count_step(report, step, spans)
        return step_s

    def _announce(self, sequences: list[Sequence]) -> None:
        job_ids: dict[Session, set[int]] = {session: set() for session in self._sessions}
        for sequence in sequences:
            origin = self._origins[sequence]
            job_ids[origin.session].add(origin.job_id)
        for session, own in job_ids.items():
            session.announce(own, self.load)

    def _commit(
        self, chunk: Chunk, output: ChunkOutput, mask: bytes | None, started_s: float, reports: dict[Session, Report]
    ) -> None:
        """Apply a chunk's output to its sequence, and report it."""
        length = self._scheduler.running[chunk.sequence_id].length
        sequence = self._scheduler.commit(chunk, [token.token_id for token in output.tokens])
        del output.tokens[sequence.length - length :]  # any that came after its end
        origin = self._origins[sequence]
        new_entry = functools.partial(reports[origin.session].progress.add, job_id=origin.job_id)
        progress = new_entry()
        if origin.arrived_s is not None:
            progress.admission.queued_s = started_s - origin.arrived_s
            progress.admission.cached_tokens = max(chunk.start - sequence.pooled_tokens, 0)
            progress.admission.system_fingerprint = self.system_fingerprint
            origin.arrived_s = None
        last = fill_progress(progress, new_entry, sequence, output, mask)
        if last.finish_reason or last.error:
            self._drop(origin.session, [origin.job_id], "error" if last.error else "finished")
        elif output.tokens:
            self._advanced[sequence] = len(output.tokens)

    def _prepare_next(self) -> None:
        """Give the sequences that have new tokens their drafts, and ask for their grammars' masks."""
        advanced, self._advanced = self._advanced, {}
        if self._speculator and advanced:
            self._speculator.propose(list(advanced))
        for sequence, count in advanced.items():
            if sequence.mask:
                self._masks.advance(sequence, sequence.output[-count:].tolist())

    def _measure_load(self) -> Load:
        scheduler = self._scheduler
        arrived_s = min(filter(None, (self._origins[head].arrived_s for head in scheduler.waiting.heads())), default=0)
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.fetching),
            used_blocks=min(scheduler.cache.used_blocks, scheduler.cache.capacity),
            total_blocks=scheduler.cache.capacity,
            queued_s=time.monotonic() - arrived_s if arrived_s else 0,
        )
