"""How many workers each pool should have, and why. Measurements and the time go in; nothing else does.

A pool grows as soon as the evidence is beyond chance. It shrinks only to a size that would have had room to spare
during the whole of the last `down_after_s`. Between those two lies a band in which wobbling load changes nothing.
"""

import bisect
import math
from collections import deque
from typing import NamedTuple, Protocol

_WINDOWS_S = (0.6, 2.0, 10.0, 60.0)  # a large rise shows in a short one, a small rise only in a long one
_SIGMAS = 3.0
_SPARE = 0.8  # the most of its target that a pool may have to carry once it has shrunk
_RETRY_BELOW = 0.6  # a size that proved too small is tried again once the load is below this share of what it was
TARGET_SHARE = 0.8  # a learnt target, as a share of the rate that a worker was seen to reach
_LEARNT_AFTER = 20  # requests
_REMEMBERED = 1000  # requests
_FORGOTTEN_AFTER = 10  # times `down_after_s`
_REGRETTED_WITHIN = 3  # times `down_after_s`
_PRESSURE_PAUSE_S = 5.0  # for the last worker to take effect
_KV_FULL, _KV_SPARE = 0.9, 0.7
_BUSY_FULL, _BUSY_TARGET, _BUSY_SPARE = 0.85, 0.7, 0.6
_BUSY_WINDOW_S = 5.0
_PROMPT_WINDOW_S = 20.0  # long prompts come seldom, so one of them must not look like a rate
_REMEMBERED_BUSY_S = 600.0


class Bounds(Protocol):
    """A pool's size and its limits."""

    wanted: int  # the size that was last decided, which counts workers that are still starting
    min: int
    max: int


class Decision(NamedTuple):
    """A size for a pool, and why."""

    workers: int
    reason: str


class Traffic(NamedTuple):
    """One measurement of the load on the attention pool."""

    offered: int  # requests so far at all routers, refused ones included
    finished: int
    queued_s: float  # the longest wait at the front of a worker's queue
    kv_usage: float
    serving: int  # attention workers


class PrefillTotals(NamedTuple):
    """What the prefill pool has been asked for so far, and what it has done, as in `PrefillStatus`."""

    asked_tokens: int = 0
    delivered_tokens: int = 0
    busy_s: float = 0.0


class _Counts:
    """A running total over time."""

    def __init__(self, keep_s: float) -> None:
        self._keep_s = keep_s
        self._points: deque[tuple[float, float]] = deque()

    def add(self, now_s: float, total: float) -> None:
        self._points.append((now_s, total))
        while len(self._points) > 1 and self._points[1][0] <= now_s - self._keep_s:
            self._points.popleft()

    def clear(self) -> None:
        self._points.clear()

    def over(self, window_s: float) -> tuple[float, float]:
        """The increase and the time, over the shortest span that covers the window, or else over all that is known."""
        now_s, total = self._points[-1]
        then_s, earlier = self._points[max(bisect.bisect_right(self._points, (now_s - window_s, math.inf)) - 1, 0)]
        return total - earlier, now_s - then_s


class _Pool:
    def __init__(self, down_after_s: float) -> None:
        self._down_after_s = down_after_s
        self._needs: deque[tuple[float, int]] = deque()  # falling: each is the most since its time

    def _decide(self, now_s: float, bounds: Bounds, grow: Decision, keep: Decision) -> Decision:
        """`grow` is what the pool needs now, and `keep` the least that would leave room to spare."""
        wanted = bounds.wanted
        self._note_need(now_s, max(keep.workers, grow.workers) if self._needs else max(wanted, keep.workers))
        if grow.workers > wanted:
            decision = grow
        elif (most := self._needs[0][1]) < wanted:
            decision = Decision(most, f"{keep.reason}, and {most} would have done for {self._down_after_s:g} s")
        elif keep.workers < wanted and wanted > bounds.min:
            decision = Decision(wanted, f"{keep.reason}, but it was higher lately")
        else:
            decision = Decision(wanted, keep.reason)
        workers = min(max(decision.workers, bounds.min), bounds.max)
        limit = "minimum" if workers == bounds.min else "maximum"
        bounded = Decision(workers, f"{decision.reason}; the {limit} is {workers}")
        return decision if workers == decision.workers else bounded

    def _hold(self, now_s: float, bounds: Bounds, reason: str) -> Decision:
        return self._decide(now_s, bounds, Decision(0, ""), Decision(bounds.wanted, reason))

    def _note_need(self, now_s: float, workers: int) -> None:
        while self._needs and self._needs[-1][1] <= workers:
            self._needs.pop()
        self._needs.append((now_s, workers))
        while self._needs[0][0] < now_s - self._down_after_s:
            self._needs.popleft()


class AttentionScaler(_Pool):
    """The attention pool's policy. Without `target_qps`, it learns one from what workers finish while requests wait."""

    def __init__(self, target_qps: float | None, max_queue_s: float, down_after_s: float) -> None:
        super().__init__(down_after_s)
        self.offered_qps = 0.0
        self._given_qps = target_qps
        self._max_queue_s = max_queue_s
        self._offered, self._finished = (_Counts(down_after_s) for _ in range(2))
        self._last: tuple[float, Traffic] | None = None
        self._served = self._worker_s = 0.0  # while there was a queue
        self._proven_qps = 0.0  # that a worker has carried without one
        self._steady_since_s = self._queued_at_s = 0.0
        self._shrunk_s = -math.inf
        self._too_few = 0, 0.0  # a size that it had to leave soon after shrinking to it, and the QPS then

    @property
    def target_qps(self) -> float | None:
        if self._given_qps or self._served < _LEARNT_AFTER:
            return self._given_qps
        return TARGET_SHARE * self._served / self._worker_s

    def decide(self, now_s: float, traffic: Traffic | None, bounds: Bounds, may_shrink: bool = True) -> Decision:
        """`traffic` is None if any router's figures are missing."""
        if not traffic:
            self._last = None
            self._offered.clear()
            self._finished.clear()
            return self._hold(now_s, bounds, "a router's figures are missing")
        self._observe(now_s, traffic, bounds.wanted, is_healthy=may_shrink)
        keep = self._keep(traffic, bounds.wanted) if may_shrink else Decision(bounds.wanted, "a worker is suspect")
        decision = self._decide(now_s, bounds, self._grow(now_s, traffic, bounds.wanted), keep)
        if decision.workers < bounds.wanted:
            self._shrunk_s = now_s
        elif decision.workers > bounds.wanted:
            if traffic.queued_s and may_shrink and now_s < self._shrunk_s + _REGRETTED_WITHIN * self._down_after_s:
                count, span_s = self._offered.over(_WINDOWS_S[1])
                self._too_few = bounds.wanted, max(self.offered_qps, count / span_s if span_s else 0.0)
            self._shrunk_s = -math.inf
        return decision

    def _observe(self, now_s: float, traffic: Traffic, wanted: int, is_healthy: bool) -> None:
        self._offered.add(now_s, traffic.offered)
        self._finished.add(now_s, traffic.finished)
        count, span_s = self._offered.over(min(_WINDOWS_S[2], self._down_after_s / 4))
        self.offered_qps = count / span_s if span_s else 0.0
        last_s, last = self._last or (now_s, traffic)
        if not self._last or traffic.serving != last.serving or traffic.serving < wanted:
            self._steady_since_s = now_s
        self._last = now_s, traffic
        has_queue = min(traffic.queued_s, last.queued_s) > self._max_queue_s / 4
        # An old backlog on one worker says nothing of the others, so the queue must be growing.
        is_falling_behind = self._offered.over(_WINDOWS_S[1])[0] >= self._finished.over(_WINDOWS_S[1])[0]
        if has_queue and traffic.serving and is_healthy and is_falling_behind:
            self._queued_at_s = now_s
            self._served += traffic.finished - last.finished
            self._worker_s += (now_s - last_s) * traffic.serving
            if self._served > _REMEMBERED:
                self._served, self._worker_s = self._served / 2, self._worker_s / 2
        elif not has_queue and traffic.serving and now_s - self._steady_since_s >= span_s >= 1:
            self._proven_qps = max(self._proven_qps, self.offered_qps / traffic.serving)
            is_old = now_s > self._queued_at_s + _FORGOTTEN_AFTER * self._down_after_s
            if is_old and self._proven_qps * self._worker_s > self._served:  # it was learnt in a slow spell
                self._served = self._worker_s = 0.0

    def _grow(self, now_s: float, traffic: Traffic, wanted: int) -> Decision:
        if target_qps := self.target_qps:
            # Arrivals are random, so a count is believed only less its margin of chance.
            spans = [self._offered.over(window_s) for window_s in _WINDOWS_S if window_s <= self._down_after_s]
            rates = [(n / s, (n - _SIGMAS * math.sqrt(n)) / s) for n, s in spans if s >= _WINDOWS_S[0] / 2]
            if beyond := [qps for qps, at_least in rates if at_least > wanted * target_qps]:
                reason = f"{beyond[0]:.3g} QPS are offered, and a worker takes {target_qps:.3g}"
                return Decision(math.ceil(beyond[0] / target_qps), reason)
        if now_s - self._steady_since_s >= _PRESSURE_PAUSE_S:
            if traffic.queued_s > self._max_queue_s:
                return Decision(wanted + 1, f"requests have queued for {traffic.queued_s:.1f} s")
            if traffic.kv_usage > _KV_FULL and traffic.queued_s:
                return Decision(wanted + 1, f"the KV caches are {traffic.kv_usage:.0%} full, and requests wait")
        return Decision(0, "")

    def _keep(self, traffic: Traffic, wanted: int) -> Decision:
        if traffic.queued_s > self._max_queue_s / 2:
            return Decision(wanted, f"requests have queued for {traffic.queued_s:.1f} s")
        offered = f"{self.offered_qps:.3g} QPS are offered"
        if target_qps := self.target_qps:
            needed = math.ceil(self.offered_qps / (_SPARE * target_qps))
            by_rate = Decision(needed, f"{offered}, and a worker takes {target_qps:.3g}")
        else:
            needed = math.ceil(self.offered_qps / (_SPARE * self._proven_qps)) if self._proven_qps else wanted
            by_rate = Decision(needed if self.offered_qps else 0, f"{offered}, and no worker has been full yet")
        if by_rate.workers <= self._too_few[0] and self.offered_qps > _RETRY_BELOW * self._too_few[1]:
            by_rate = Decision(self._too_few[0] + 1, f"{offered}, for which {self._too_few[0]} proved too few")
        by_cache = math.ceil(traffic.kv_usage * traffic.serving / _KV_SPARE)
        if by_cache > max(by_rate.workers, 1):
            return Decision(by_cache, f"the KV caches are {traffic.kv_usage:.0%} full")
        return by_rate


class ExpertScaler(_Pool):
    """The expert pool's policy, which goes by the share of the time that its workers compute."""

    _WORKERS = "expert workers"

    def __init__(self, down_after_s: float) -> None:
        super().__init__(down_after_s)
        self._busy = _Counts(_BUSY_WINDOW_S)

    def decide(self, now_s: float, busy_s: float | None, bounds: Bounds, may_shrink: bool = True) -> Decision:
        """`busy_s` is the time that all have computed so far. It is None unless all `wanted` serve and report."""
        if busy_s is None:
            self._busy.clear()
            return self._hold(now_s, bounds, "the pool is changing, or a worker's figures are missing")
        self._busy.add(now_s, busy_s)
        spent_s, span_s = self._busy.over(_BUSY_WINDOW_S)
        if span_s < _BUSY_WINDOW_S:
            return self._hold(now_s, bounds, "its busy time is being measured")
        busy_workers = spent_s / span_s
        reason = f"{self._WORKERS} are busy {min(busy_workers / bounds.wanted, 1):.0%} of the time"
        is_full = busy_workers > _BUSY_FULL * bounds.wanted
        grow = Decision(math.ceil(min(busy_workers, bounds.wanted) / _BUSY_TARGET) if is_full else 0, reason)
        keep = Decision(math.ceil(busy_workers / _BUSY_SPARE), reason)
        return self._decide(now_s, bounds, grow, keep if may_shrink else Decision(bounds.wanted, "a worker is suspect"))


class EncoderScaler(ExpertScaler):
    """The encoder pool's policy, which is the same."""

    _WORKERS = "encoder workers"


class PrefillScaler(_Pool):
    """The prefill pool's policy, which compares the prompt tokens that are asked for with a busy worker's rate."""

    def __init__(self, down_after_s: float) -> None:
        super().__init__(down_after_s)
        self._window_s = min(_PROMPT_WINDOW_S, down_after_s)
        self._asked = _Counts(self._window_s)
        self._known = PrefillTotals()  # as of the last delivery, since a prompt's time is spent before its tokens count
        self._delivered_tokens = self._busy_s = 0.0

    def decide(self, now_s: float, totals: PrefillTotals, bounds: Bounds, may_shrink: bool = True) -> Decision:
        self._asked.add(now_s, totals.asked_tokens)
        if totals.delivered_tokens > self._known.delivered_tokens:
            kept = 0.5 if self._busy_s > _REMEMBERED_BUSY_S else 1
            self._delivered_tokens = (
                kept * self._delivered_tokens + totals.delivered_tokens - self._known.delivered_tokens
            )
            self._busy_s = kept * self._busy_s + totals.busy_s - self._known.busy_s
            self._known = totals
        asked_rate = self._asked.over(self._window_s)[0] / self._window_s
        reason = f"{asked_rate:,.0f} prompt tokens a second are asked for"
        if asked_rate and not self._busy_s:
            return self._hold(now_s, bounds, f"{reason}, and no worker's speed is known yet")
        busy_workers = 0.0
        if asked_rate:
            worker_rate = self._delivered_tokens / self._busy_s
            busy_workers = asked_rate / worker_rate
            reason += f", and a worker computes {worker_rate:,.0f}"
        is_full = busy_workers > _BUSY_FULL * bounds.wanted
        grow = Decision(math.ceil(busy_workers / _BUSY_TARGET) if is_full else 0, reason)
        keep = Decision(math.ceil(busy_workers / _BUSY_SPARE), reason)
        return self._decide(now_s, bounds, grow, keep if may_shrink else Decision(bounds.wanted, "a worker is suspect"))
