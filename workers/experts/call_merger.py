"""Running the calls of many links one pass at a time. Calls for the same layer are merged into one pass."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from moesaic.workers.exchange.protocol.received import ExpertRows
from moesaic.workers.experts.merge_policy import MergePolicy, WaitingCall

# After this many calls in a row, a link is taken to be the only one. Catching up with another takes far fewer.
_ALONE_AFTER_CALLS = 256


def _check_sizes(expert_ids: Tensor, rows: list[int], sizes: list[int]) -> None:
    """Each id has one output, so a call with too many or too few ids would shift the outputs of the next call."""
    named = (expert_ids.cpu().numpy() >= 0).cumsum()[np.cumsum(rows) * expert_ids.shape[1] - 1]
    if named.tolist() != np.cumsum(sizes).tolist():
        raise ValueError("a call's ids disagree with its number of outputs")


class CallMerger:
    """The queue of the calls that come over gloo and NCCL. Mailboxes have a queue of their own, in native code.

    It has no thread of its own. A link's thread that finds the experts idle runs the next pass, even for other links.
    So a single caller never has to wake another thread, and after a while it skips the queue too.
    """

    def __init__(self, run_pass: Callable[[int, Tensor, Tensor, Tensor], None], policy: MergePolicy | None) -> None:
        """Without a policy, calls run singly and in the order of their arrival."""
        self._run_pass = run_pass
        self._policy = policy
        self._changed = threading.Condition(threading.Lock())
        self._waiting: dict[Hashable, WaitingCall] = {}
        self._calls: dict[Hashable, ExpertRows] = {}
        self._busy = False
        self._running = threading.Lock()
        self._next = threading.Lock()  # whoever waits for `_running` holds this, which makes that lock fair
        self._passes = 0
        # Threads may race for these two, which can cost time but does no harm.
        self._last_caller = 0
        self._streak = 0

    def compute(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> tuple[int, int]:
        caller = threading.get_ident()
        self._streak = self._streak + 1 if caller == self._last_caller else 0
        self._last_caller = caller
        if self._streak > _ALONE_AFTER_CALLS and not self._waiting:
            self._passes += 1
            return self.compute_at_once(layer, rows, expert_ids, out)
        with self._changed:
            self._calls[caller] = call = ExpertRows(rows, expert_ids, out)
            self._waiting[caller] = waiting = WaitingCall(layer, out.shape[0], time.monotonic())
            if self._policy:
                self._policy.arrived(caller, waiting)
            while call.result is None:
                if self._busy:
                    self._changed.wait()
                elif not self._policy:
                    self._serve([next(iter(self._waiting))])
                elif (decision := self._policy.choose(self._waiting, time.monotonic())).layer is None:
                    self._changed.wait(decision.wait_s)
                else:
                    self._serve([other for other, own in self._waiting.items() if own.layer == decision.layer])
        if isinstance(call.result, Exception):
            raise call.result
        return call.result

    def compute_at_once(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> tuple[int, int]:
        """As `compute`, but without the queue: it waits only for a pass that has already been picked."""
        self._take_turn()
        try:
            started_ns = time.time_ns()
            self._run_pass(layer, rows, expert_ids, out)
            return started_ns, time.time_ns()
        finally:
            self._running.release()

    def compute_together(self, layer: int, calls: Sequence[ExpertRows]) -> None:
        """Run calls that have already been picked, as one pass, and set their results."""
        self._passes += 1
        self._take_turn()
        try:
            self._run(layer, calls)
        finally:
            self._running.release()

    def count_passes(self) -> int:
        """Wait for any pass that has been picked, and count those of `compute` and `compute_together`."""
        self._take_turn()
        self._running.release()
        return self._passes

    def _take_turn(self) -> None:
        with self._next:
            self._running.acquire()

    def _serve(self, callers: list[Hashable]) -> None:
        served = {caller: self._waiting.pop(caller) for caller in callers}
        calls = [self._calls.pop(caller) for caller in callers]
        started_s = time.monotonic()
        self._busy = True
        self._changed.release()
        try:
            self.compute_together(served[callers[0]].layer, calls)
        finally:
            self._changed.acquire()
            self._busy = False
            if self._policy:
                self._policy.served(served, started_s, time.monotonic())
            self._changed.notify_all()

    def _run(self, layer: int, calls: Sequence[ExpertRows]) -> None:
        started_ns = time.time_ns()
        first = calls[0]
        try:
            if len(calls) == 1:
                self._run_pass(layer, first.rows, first.expert_ids, first.out)
            else:
                sizes = [call.out.shape[0] for call in calls]
                expert_ids = torch.cat([call.expert_ids for call in calls])
                _check_sizes(expert_ids, [len(call.rows) for call in calls], sizes)
                out = first.out.new_empty(sum(sizes), first.out.shape[1])
                self._run_pass(layer, torch.cat([call.rows for call in calls]), expert_ids, out)
                for call, part in zip(calls, out.split_with_sizes(sizes), strict=True):
                    call.out.copy_(part)
        except Exception as error:
            if len(calls) == 1:
                first.result = error
            else:  # one link's bad call must not fail another link
                for call in calls:
                    self._run(layer, [call])
            return
        ended_ns = time.time_ns()
        for call in calls:
            call.result = started_ns, ended_ns
