"""The expert worker's end of `ipc` links."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NoReturn, TypeVar

from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.exchange.device import picking
from moesaic.workers.exchange.device.outbox import trade_outboxes
from moesaic.workers.exchange.device.passes import Inbox, Passes
from moesaic.workers.exchange.protocol.received import ComputeTogether, PassTotals
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.protocol.wire import Header, Kind, LinkError, Wire
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import DeviceKernels, ExpertTable
from moesaic.workers.kernels.streams import CudaCapture, Mark, SideStream

_PASSES_IN_GRAPH = 8
_PATIENCE_S = 0.05  # for which the GPU polls for a further call
_NAP_S = 0.005  # between two looks after that
_Result = TypeVar("_Result")


class IpcServer:
    """One thread that keeps the GPU answering the calls of all `ipc` links.

    It replays a graph of several passes, each of which picks, merges, computes and answers calls on the device. It
    computes a pass itself only if the device cannot, as for experts in tiers. Other threads' changes run on it too.
    """

    def __init__(
        self, end: LinkEnd, kernels: DeviceKernels, form: ExpertFormat, compute: ComputeTogether, max_hold_s: float
    ) -> None:
        """A call waits at most `max_hold_s` for others to merge with. If that is 0, none are merged."""
        self._end = end
        self._compute = compute
        self._passes = Passes(end.terms, kernels, form)
        self._passes.state[picking.MAX_HOLD_NS.value] = round(max_hold_s * 1e9)
        self._passes.run()  # which compiles the kernels, so that no link waits for that
        self._state: list[int] = self._passes.state.tolist()  # as the last launch left it
        self._launched_ns = 0
        self._stream = SideStream(end.device, exclusive=True)
        self._replay: Callable[[], object] = self._passes.run
        self._capture = CudaCapture() if end.device.type == "cuda" else None  # one, so that its memory is used again
        self._has_experts = False
        self._links: dict[int, tuple[Inbox, Future[NoReturn]]] = {}  # by their place, with what ends them
        self._changes: queue.SimpleQueue[tuple[Callable[[], object], Future[object]] | None] = queue.SimpleQueue()
        self._ended: Future[NoReturn] = Future()
        self._asking = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="answer calls", daemon=True)
        self._thread.start()

    def use_experts(self, kernels: object, tables: Sequence[ExpertTable]) -> None:
        """Answer calls on the device from these tables, one for each layer. Once it returns, the old ones are free."""

        def use() -> None:
            self._passes.use_experts(tables)
            self._has_experts = bool(tables)

        Mark(self._end.device).wait()  # the tables may still be on their way to the device
        self._ask(use)

    def holding_kernels(self) -> contextlib.AbstractContextManager[None]:
        """A GPU's kernels can run on several streams at once, so it holds nothing."""
        return contextlib.nullcontext()

    def set_large_call_pairs(self, pairs: int) -> None:
        self._ask(lambda: self._passes.state[picking.LARGE_CALL_PAIRS.value].fill_(pairs))

    def take_rows(self) -> list[int]:
        def take() -> list[int]:
            rows: list[int] = self._passes.load.flatten().tolist()
            self._passes.load.zero_()
            return rows

        return self._ask(take)

    def totals(self) -> PassTotals:
        if self._ended.done():
            self._ended.result()
        return PassTotals(busy_ns=self._state[picking.BUSY_NS.value], pass_started_ns=self._launched_ns)

    def close(self) -> None:
        self._changes.put(None)
        self._passes.interrupt.fill_(1)
        self._thread.join()

    def keep_shared_link(self, wire: Wire, max_rows: int) -> None:
        """Have the link's calls answered, and send heartbeats, until it ends with an error."""
        outboxes = trade_outboxes(wire, self._end.terms.payloads, max_rows, self._end.device, is_caller=False)
        with self._answering(Inbox(*outboxes, max_rows)) as failure:
            while not wire.wait_for_hang_up(0):
                wire.send(Header(Kind.ALIVE))
                with contextlib.suppress(TimeoutError):
                    failure.result(heartbeat_interval_s(self._end.timeout_s))

    @contextlib.contextmanager
    def _answering(self, inbox: Inbox) -> Iterator[Future[NoReturn]]:
        failure: Future[NoReturn] = Future()
        # It does not wait, since the heartbeats must begin even if the host is busy with a long pass.
        self._post(lambda: self._add(inbox, failure))
        try:
            yield failure
        finally:
            self._post(lambda: self._drop([link for link, own in self._links.items() if own[1] is failure]))

    def _post(self, change: Callable[[], object]) -> Future[object]:
        """Have a change made between two launches."""
        done: Future[object] = Future()
        with self._asking:
            if self._ended.done():
                self._ended.result()
            self._changes.put((change, done))
        self._passes.interrupt.fill_(1)
        return done

    def _ask(self, change: Callable[[], _Result]) -> _Result:
        return self._post(change).result()  # type: ignore[return-value]

    def _serve(self) -> None:
        error: Exception = UnavailableError("the expert worker is stopping")
        try:
            with self._stream.current():
                while self._make_changes():
                    self._answer_calls()
        except Exception as own:
            error = UnavailableError(f"its ipc links have failed: {own!r}")
        with self._asking:
            self._ended.set_exception(error)
        self._drop(list(self._links), error, on_device=False)
        while not self._changes.empty():
            if change := self._changes.get():
                change[1].set_exception(error)

    def _make_changes(self) -> bool:
        """Make the posted changes, and return whether to go on. An idle worker first waits briefly for one."""
        self._passes.interrupt.zero_()
        is_idle = self._state[picking.STOP.value] == picking.IDLE.value
        wait_s = None if not self._links else _NAP_S if is_idle else 0
        with contextlib.suppress(queue.Empty):
            while change := self._changes.get(timeout=wait_s):
                try:
                    change[1].set_result(change[0]())
                except Exception as error:
                    change[1].set_exception(error)
                    raise
                wait_s = 0 if self._links else None
            return False
        return True

    def _answer_calls(self) -> None:
        passes = self._passes
        is_idle = self._state[picking.STOP.value] == picking.IDLE.value
        passes.state[picking.PATIENCE_NS.value].fill_(0 if is_idle else round(_PATIENCE_S * 1e9))
        self._launched_ns = time.monotonic_ns()
        if self._has_experts and not is_idle:
            stop = self._launch(self._replay)
        elif (stop := self._launch(passes.pick)) == picking.RUNNING.value:
            stop = self._launch(passes.fetch, passes.compute, passes.answer)
        if stop == picking.NEEDS_HOST.value:
            self._compute_on_host()
        elif stop == picking.INTERRUPTED.value:
            bad = passes.links[:, picking.IS_BAD.value].nonzero().flatten().tolist()
            self._drop(bad, LinkError("it sent a word that is not a valid call"))
        self._launched_ns = 0

    def _launch(self, *launches: Callable[[], object]) -> int:
        """Let the passes go on, and wait for these launches. Returns why passes have stopped, if they have."""
        self._passes.state[picking.STOP.value].fill_(picking.RUNNING.value)
        for launch in launches:
            launch()
        self._stream.finish()
        self._state = self._passes.state.tolist()
        return int(self._state[picking.STOP.value])

    def _compute_on_host(self) -> None:
        calls = self._passes.fetched_calls()
        with self._stream.stepping_aside():  # the store frees and fills its memory in the order of the default stream
            self._compute(self._state[picking.LAYER.value], list(calls.values()))
        for link, call in calls.items():
            if isinstance(call.result, Exception):
                self._drop([link], call.result)
        self._launch(self._passes.answer)

    def _add(self, inbox: Inbox, failure: Future[NoReturn]) -> None:
        free = sorted(set(range(picking.MOST_LINKS.value)) - set(self._links))
        if not free:
            failure.set_exception(LinkError(f"an expert worker takes at most {len(self._links)} ipc links"))
            return
        self._links[free[0]] = inbox, failure
        if self._passes.set_link(free[0], inbox) and self._capture:
            self._stream.finish()
            self._capture.begin()
            for _ in range(_PASSES_IN_GRAPH):
                self._passes.run()
            self._replay = self._capture.end()

    def _drop(self, links: list[int], error: Exception | None = None, on_device: bool = True) -> None:
        for link in links:
            if on_device:
                self._passes.set_link(link, None)
            _, failure = self._links.pop(link)
            if error:
                failure.set_exception(error)
