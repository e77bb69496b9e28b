"""What an attention worker keeps for one router."""

import queue
import threading

from moesaic.protos.contracts.settings import MAX_UNREAD_STEPS
from moesaic.protos.worker_pb2 import AtWork, Load, Report, Span, Step
from moesaic.workers.attention.grammars.compiler import Grammars
from moesaic.workers.attention.scheduling.sequence import Sequence

_RECEIPT_TIMEOUT_S = 1.0


class Session:
    """One router's jobs, and the reports on their way to it."""

    def __init__(self, is_paced: bool = True) -> None:
        """Unless it `is_paced`, the engine never waits for its reports to be read."""
        self.reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self.sequences: dict[int, Sequence] = {}
        self.at_work: set[int] = set()  # the ids of the jobs that the router would suspect if this worker died
        self.unread_steps = 0
        self.steps_to_trace = 0
        self.grammars: Grammars | None = None
        self.last_grammar = ""  # belongs to the thread that submits
        self.receipt = threading.Event()  # clear while the router owes one
        self.receipt.set()
        self._has_left = False
        self._is_paced = is_paced

    @property
    def is_behind(self) -> bool:
        return self._is_paced and bool(self.sequences) and self.unread_steps >= MAX_UNREAD_STEPS

    def note_leaving(self) -> None:
        """Stop waiting for this router's receipts, which would hold up other routers' jobs. Any thread may call it."""
        self._has_left = True
        self.receipt.set()

    def trace(self, steps: int) -> None:
        self.steps_to_trace = steps

    def count_step(self, report: Report, step: Step, spans: list[Span]) -> None:
        """Add a finished step to the router's next report, with its spans if the router has asked for a trace."""
        report.step.CopyFrom(step)
        self.unread_steps += 1
        if self.steps_to_trace:
            report.spans.extend(spans)
            self.steps_to_trace -= 1

    def acknowledge(self, steps: int) -> None:
        self.unread_steps -= steps

    def announce(self, job_ids: set[int], load: Load) -> None:
        """Tell the router which of its jobs are about to be worked on, if that has changed.

        If the step crashes this process, the message may never leave it. So when the change concerns a job that has
        lost a worker before, this waits until the router confirms it, unless the router still owes the last receipt.
        """
        if job_ids == self.at_work:
            return
        has_resumed_job = any(self.sequences[job_id].is_resumed for job_id in job_ids ^ self.at_work)
        wants_receipt = has_resumed_job and self.receipt.is_set()
        self.at_work = job_ids
        if wants_receipt:
            self.receipt.clear()
        self.reports.put(Report(at_work=AtWork(job_ids=job_ids, wants_receipt=wants_receipt), load=load))
        if wants_receipt and not self._has_left:
            self.receipt.wait(_RECEIPT_TIMEOUT_S)
