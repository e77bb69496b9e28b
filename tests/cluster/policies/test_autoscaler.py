import math

import numpy as np
import pytest

from moesaic.cluster.policies.autoscaler import AttentionScaler, ExpertScaler, Traffic
from moesaic.protos.admin_pb2 import PoolStatus

TICK_S = 0.2


class Pool:
    """Poisson arrivals at workers that each finish `capacity` a second."""

    def __init__(self, target_qps=50, capacity=math.inf, wanted=1, seed=0):
        self.scaler, self.capacity = AttentionScaler(target_qps, 2, 60), capacity
        self.bounds, self.rng = PoolStatus(wanted=wanted, min=1, max=8), np.random.default_rng(seed)
        self.now_s = self.offered = self.finished = 0
        self.changes = []

    def run(self, seconds, qps, missing=False, may_shrink=True, **overrides):
        for _ in range(round(seconds / TICK_S)):
            self.now_s += TICK_S
            self.offered += self.rng.poisson((qps(self.now_s) if callable(qps) else qps) * TICK_S)
            rate = self.capacity * overrides.get("serving", self.bounds.wanted)
            self.finished = min(self.offered, self.finished + rate * TICK_S)
            traffic = Traffic(self.offered, self.finished, (self.offered - self.finished) / rate, 0, self.bounds.wanted)
            traffic = None if missing else traffic._replace(**overrides)
            workers, self.reason = self.scaler.decide(self.now_s, traffic, self.bounds, may_shrink)
            assert self.reason
            if workers != self.bounds.wanted:
                self.changes.append(workers)
                self.bounds.wanted = workers
        return self.bounds.wanted


@pytest.mark.parametrize("seed", range(5))
def test_it_grows_within_a_second_and_shrinks_after_a_minute(seed):
    pool = Pool(seed=seed)
    assert pool.run(30, 20) == 1
    assert pool.run(1, 180) >= 2
    assert pool.run(30, 180) in (4, 5)
    assert pool.run(55, 20) >= 4
    assert pool.run(25, 20) == 1


@pytest.mark.parametrize("qps", [95, 100, lambda now_s: 100 + 15 * math.sin(now_s / 7)])
def test_load_that_wobbles_around_a_threshold_causes_no_flapping(qps):
    pool = Pool(wanted=2)
    pool.run(1800, qps)
    assert pool.changes in ([], [3])


@pytest.mark.parametrize(("serving", "changes"), [(1, [3]), (2, [3]), (3, [3, 4])])
def test_a_queue_adds_no_worker_while_those_asked_for_are_still_starting(serving, changes):
    pool = Pool()
    assert pool.run(10, 130) == 3
    pool.run(60, 130, serving=serving, queued_s=9)
    assert pool.changes == changes


@pytest.mark.parametrize(
    ("veto", "reason"),
    [
        ({"missing": True}, "figures are missing"),
        ({"may_shrink": False}, "suspect"),
        ({"queued_s": 1.5}, "queued for 1.5 s"),
        ({"kv_usage": 0.6}, "60% full"),
    ],
)
def test_doubt_and_pressure_hold_the_size(veto, reason):
    pool = Pool(wanted=4)
    assert pool.run(200, 1, **veto) == 4
    assert reason in pool.reason
    assert pool.run(55, 1) == 4
    assert pool.run(10, 1) == 1


@pytest.mark.parametrize("pressure", [{"queued_s": 3}, {"kv_usage": 0.95, "queued_s": 0.1}])
def test_pressure_adds_one_worker_at_a_time_up_to_the_maximum(pressure):
    pool = Pool()
    assert pool.run(6, 1, **pressure) == 2
    pool.run(60, 1, **pressure)
    assert pool.changes == list(range(2, 9))
    assert "the maximum is 8" in pool.reason


def test_capacity_is_learnt_from_workers_that_have_a_queue():
    pool = Pool(target_qps=None, capacity=40)
    assert (pool.run(30, 20), pool.scaler.target_qps) == (1, None)
    assert pool.run(30, 140) in (5, 6)
    assert pool.scaler.target_qps == pytest.approx(32, rel=0.05)
    assert pool.run(100, 20) == 1


def test_what_was_learnt_in_a_slow_spell_is_forgotten():
    pool = Pool(target_qps=None, capacity=40)
    pool.run(60, 10)
    pool.capacity = 1
    assert pool.run(40, 10) == 8
    pool.capacity = 40
    assert pool.run(900, 10) <= 2


def test_a_target_that_is_too_high_causes_no_flapping():
    pool = Pool(target_qps=25, capacity=10)
    pool.run(1800, 14)
    assert pool.changes == [2, 1, 2]
    assert pool.run(100, 4) == 1


def test_the_expert_pool_follows_busy_time():
    scaler, bounds, clock = ExpertScaler(60), PoolStatus(wanted=2, min=1, max=4), [0.0, 0.0]

    def run(seconds, busy_workers):
        for _ in range(seconds):
            clock[0] += 1
            clock[1] += min(busy_workers or 0, bounds.wanted)
            bounds.wanted = scaler.decide(clock[0], busy_workers and clock[1], bounds).workers
        return bounds.wanted

    assert [run(100, 1.5), run(6, 1.9), run(100, 1.9), run(100, None), run(50, 0.5), run(30, 0.5)] == [2, 3, 3, 3, 3, 1]
