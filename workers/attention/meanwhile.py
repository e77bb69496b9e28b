"""Work that the engine leaves until a step is under way, so that the step does not wait for it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from moesaic.protos.worker_pb2 import Report
from moesaic.workers.attention.session import Session


class Meanwhile:
    """A second thread that sends the last step's reports and plans the next step, while the engine's is in the runner.

    The two never touch the engine's state at the same time: the runner uses it only after `await_work`,
    and `end_step` waits too.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "meanwhile")
        self._reports: dict[Session, Report] = {}
        self._plan_ahead: Callable[[], None] | None = None
        self._work: Future[None] | None = None
        self._was_launched = False  # whether the runner said when the last step was under way, as not all do

    def begin_step(self, plan_ahead: Callable[[], None]) -> None:
        self._plan_ahead = plan_ahead

    def launch(self) -> None:
        """Start the work. A step that is run again calls this again, which does nothing."""
        if self._plan_ahead and not self._work:
            self._work = self._thread.submit(self._run, self._plan_ahead)

    def await_work(self) -> None:
        """Once it returns, the engine's thread may use the state again."""
        if self._work:
            self._work.result()

    def end_step(self) -> None:
        work = self._work
        self._work = self._plan_ahead = None
        self._was_launched = bool(work)
        if work:
            work.result()
        self.send_reports()

    def report(self, reports: dict[Session, Report], may_wait: bool) -> None:
        """Send reports, at once or when the next step is launched. Before it waits, the engine must `send_reports`."""
        self.send_reports()
        self._reports = reports
        if not (may_wait and self._was_launched):
            self.send_reports()

    def send_reports(self) -> None:
        while self._reports:
            session, report = self._reports.popitem()
            session.reports.put(report)

    def close(self) -> None:
        self.send_reports()
        self._thread.shutdown()

    def _run(self, plan_ahead: Callable[[], None]) -> None:
        self.send_reports()
        plan_ahead()
