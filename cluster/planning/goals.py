"""What a plan makes the most of: the throughput for requests that arrive at once, or the QPS within a target."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from moesaic.cluster.planning.estimates.memory import MemoryPlan, plan_memory
from moesaic.cluster.planning.estimates.queueing import LatencyTarget, PoissonQueue, burst_latency
from moesaic.cluster.planning.estimates.scenario import Scenario
from moesaic.cluster.planning.estimates.speed import Speed, SpeedEstimator
from moesaic.protos.errors import ConfigError

_LEAST_FLAG = 0.001
_MOST_FLAG = 10_000_000
_RUNNING = sorted({int(2**octave * share) for octave in range(17) for share in (1, 1.25, 1.5, 1.75)})


class Traffic(NamedTuple):
    """Requests that arrive at random, and the latency that they should get."""

    qps: float | None  # None asks for as many as the target allows
    target: LatencyTarget

    def is_met_by(self, max_qps: float) -> bool:
        return max_qps >= self.qps if self.qps else max_qps > 0


def read_traffic(qps: float | None, first_token_ms: float | None, between_tokens_ms: float | None) -> Traffic | None:
    """The traffic that the command's flags describe, if any of them is given."""
    flags = {"--qps": qps, "--first-token-ms": first_token_ms, "--between-tokens-ms": between_tokens_ms}
    given = {flag: value for flag, value in flags.items() if value is not None}
    for flag, value in given.items():
        if not _LEAST_FLAG <= value <= _MOST_FLAG:
            raise ConfigError(f"{flag} must be a number from {_LEAST_FLAG} to {_MOST_FLAG:,}, not {value:g}")
    target = LatencyTarget((first_token_ms or math.inf) / 1e3, (between_tokens_ms or math.inf) / 1e3)
    return Traffic(qps, target) if given else None


@dataclass(frozen=True)
class Plan:
    """A scenario that fits its hardware, with its estimated memory and speed."""

    scenario: Scenario
    memory: MemoryPlan
    speed: Speed
    max_qps: float  # the most requests a second that it serves, within any target


class Goal(Protocol):
    """Rates scenarios. Both methods raise `ConfigError` for one that does not fit its hardware."""

    def score(self, scenario: Scenario) -> float:
        """Higher is better. It does not fall with more groups, or when they share less of a node."""

    def plan(self, scenario: Scenario) -> Plan: ...


class BurstGoal:
    """The most output tokens a second, for the workload's requests arriving at once."""

    def score(self, scenario: Scenario) -> float:
        return SpeedEstimator.of(scenario, plan_memory(scenario)).burst_tokens_per_s()

    def plan(self, scenario: Scenario) -> Plan:
        memory = plan_memory(scenario)
        estimator = SpeedEstimator.of(scenario, memory)
        tokens_per_s = estimator.burst_tokens_per_s()
        latency = burst_latency(estimator.worker(), scenario.offered)
        speed = estimator.speed(latency, tokens_per_s, scenario.running)
        return Plan(scenario, memory, speed, tokens_per_s / scenario.workload.output_tokens)


class TrafficGoal:
    """The most requests a second within a latency target. It also chooses how many sequences a worker runs at once."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._known: dict[Hashable, tuple[float, int]] = {}

    def score(self, scenario: Scenario) -> float:
        """If even a request that comes alone misses the target, the score is negative, and says by how much."""
        worker_score, _ = self._best_for_worker(scenario)
        return worker_score * scenario.attention_workers if worker_score > 0 else worker_score

    def plan(self, scenario: Scenario) -> Plan:
        """The speed is that at the traffic's rate, or at the highest within the target if that is lower."""
        max_qps = max(self.score(scenario), 0)
        worker_score, most = self._best_for_worker(scenario)
        running = next(
            count for count in _limits(most) if self._worker_score(_running(scenario, count)) >= worker_score
        )
        scenario = _running(scenario, running)
        memory = plan_memory(scenario)
        estimator = SpeedEstimator.of(scenario, memory)
        qps = min(self._traffic.qps or max_qps, max_qps)
        latency = PoissonQueue(estimator.worker()).latency(qps / scenario.attention_workers)
        output_tokens = scenario.workload.output_tokens
        decoding = qps * (output_tokens - 1) * latency.between_tokens_s
        speed = estimator.speed(latency, qps * output_tokens, max(decoding, 1))
        return Plan(scenario, memory, speed, max_qps)

    def _best_for_worker(self, scenario: Scenario) -> tuple[float, int]:
        """One attention worker's best score, and the limit on its running sequences that gives it."""
        key = scenario.pools, scenario.config.attention.max_batch_tokens, scenario.groups_per_node, scenario.may_stream
        if key not in self._known:
            self._known[key] = max((self._worker_score(own), own.sequences) for own in _worth_trying(scenario))
        return self._known[key]

    def _worker_score(self, scenario: Scenario) -> float:
        queue = PoissonQueue(SpeedEstimator.of(scenario, plan_memory(scenario)).worker())
        target = self._traffic.target
        return queue.highest_qps(target) or -target.share_taken(queue.latency(0))


def _running(scenario: Scenario, sequences: int) -> Scenario:
    """The scenario with this many requests open on each attention worker."""
    return replace(scenario, workload=scenario.workload._replace(concurrency=sequences * scenario.attention_workers))


def _limits(most: int) -> list[int]:
    return [*_RUNNING[: bisect.bisect_left(_RUNNING, most)], most]


def _worth_trying(scenario: Scenario) -> list[Scenario]:
    """The most sequences that fit. Where the KV cache takes memory from the weights, fewer may be faster."""
    alone = _running(scenario, 1)
    best = plan_memory(alone)
    limits = _limits(_running(scenario, alone.batch_tokens).sequences)

    def tiers_with(sequences: int) -> tuple[dict[str, int], ...] | None:
        with contextlib.suppress(ConfigError):
            memory = plan_memory(_running(scenario, sequences))
            return memory.tiers, memory.streamed, memory.table_tiers
        return None

    best_tiers = best.tiers, best.streamed, best.table_tiers
    costs_nothing = bisect.bisect_left(limits, True, key=lambda count: tiers_with(count) != best_tiers)
    worth = [limits[costs_nothing - 1], *itertools.takewhile(tiers_with, limits[costs_nothing:])]
    return [_running(scenario, count) for count in worth]
