"""Timing attention workers that take turns within one batch of requests.

A shared machine's speed drifts by tens of percent from one run to the next, which would hide a difference of 3%.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from moesaic.protos.worker_pb2 import Command, Job
from moesaic.workers.attention.worker import AttentionWorker


@dataclass
class Timed:
    """What one worker made of a batch."""

    seconds: float = 0.0
    first_token_s: float = 0.0  # until any request had one
    tokens: dict[int, list[int]] = field(default_factory=dict)  # by job

    @property
    def decode_s(self) -> float:
        return self.seconds - self.first_token_s


class Gated:
    """A worker that runs a step only when it is told to."""

    def __init__(self, worker: AttentionWorker) -> None:
        self.worker = worker
        self._engine = engine = worker._engine
        self._may_run = threading.Semaphore(0)
        self._has_run = threading.Semaphore(0)
        self._step = engine._step
        engine._step = self._gated_step  # type: ignore[method-assign]
        self._session = engine.open()
        engine.submit(self._session, Command(steps_read=1 << 30))
        self.timed = Timed()
        self.open_jobs = 0

    @property
    def made(self) -> int:
        return sum(map(len, self.timed.tokens.values()))

    def submit(self, jobs: Sequence[Job]) -> None:
        self.timed = Timed()
        self.open_jobs = len(jobs)
        commands = [Command(start=job) for job in jobs]

        def submit_together() -> None:
            for number, command in enumerate(commands):
                command.start.id = number
                self._engine.submit(self._session, command)

        self._engine.post(submit_together)

    def take_turn(self, least_s: float) -> None:
        """The turn lasts until the worker has written all its blocks, so that it does none of that in another's."""
        started_s = time.perf_counter()
        while True:
            self._may_run.release()
            self._has_run.acquire()
            self._read_reports()
            if self.made and not self.timed.first_token_s:
                self.timed.first_token_s = self.timed.seconds + time.perf_counter() - started_s
            if not self.open_jobs or time.perf_counter() > started_s + least_s:
                break
        while any(saver.queued for saver in self.worker._kv_tiers._savers.values()):
            time.sleep(0.001)
        self.timed.seconds += time.perf_counter() - started_s

    def _gated_step(self) -> None:
        if not self._engine._origins:
            return self._step()
        self._may_run.acquire()
        self._step()
        self._engine._meanwhile.send_reports()
        return self._has_run.release()

    def _read_reports(self) -> None:
        while not self._session.reports.empty():
            for progress in self._session.reports.get().progress:
                if progress.error:
                    raise RuntimeError(progress.error)
                if progress.HasField("token_id"):
                    self.timed.tokens.setdefault(progress.job_id, []).append(progress.token_id)
                if progress.finish_reason:
                    self.open_jobs -= 1


def take_turns(workers: Sequence[Gated], jobs: Sequence[Job], turn_s: float) -> list[Timed]:
    """Run the jobs on each worker. The one with the fewest tokens goes next. All must make the same tokens."""
    for worker in workers:
        worker.submit(jobs)
    while unfinished := [worker for worker in workers if worker.open_jobs]:
        min(unfinished, key=lambda worker: (worker.made, worker.timed.seconds)).take_turn(turn_s)
    if any(worker.timed.tokens != workers[0].timed.tokens for worker in workers):
        raise SystemExit("error: the workers' tokens differ")
    return [worker.timed for worker in workers]
