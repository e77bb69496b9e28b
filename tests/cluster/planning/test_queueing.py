"""The queueing formulas, against a simulation on the real scheduler."""

import itertools
import random

import pytest

from moesaic.cluster.planning.estimates.queueing import LatencyTarget, PoissonQueue, Worker, burst_latency
from tests.cluster.planning.simulation import simulate


def mostly_fixed_s(prompt_rows, decoding):
    """As on a GPU, where reading the weights takes most of a step."""
    return 0.02 + 2e-5 * prompt_rows + 5e-5 * decoding


def mostly_per_row_s(prompt_rows, decoding):
    """As on a CPU. The first rows cost the most, since each brings new experts to read."""
    return 0.02 + 0.06 * (1 - 0.75 ** (prompt_rows + decoding)) + 0.0012 * prompt_rows + 0.002 * decoding


LIMITS = {  # tokens in a step, running sequences, and the tokens of a prompt and of an answer
    "prompts share steps": (512, 256, 128, 16),
    "requests wait for a place": (512, 8, 128, 16),
    "prompts take several steps": (256, 64, 1000, 20),
    "one at a time": (64, 1, 20, 5),
}
WORKERS = [
    pytest.param(Worker(step_s, *limits), id=f"{name}, {step_s.__name__}")
    for (name, limits), step_s in itertools.product(LIMITS.items(), (mostly_fixed_s, mostly_per_row_s))
]


def poisson_arrivals_s(qps, count=600):
    """Scaled to the exact rate, since near a worker's limit a few percent more double the queue."""
    draw = random.Random(0)
    times = list(itertools.accumulate(draw.expovariate(1) for _ in range(count)))
    return [time * count / times[-1] / qps for time in times]


@pytest.mark.parametrize("worker", WORKERS)
@pytest.mark.parametrize("requests", [1, 7, 150])
def test_requests_that_arrive_at_once_wait_as_on_the_scheduler(worker, requests):
    assert burst_latency(worker, requests)[:2] == pytest.approx(simulate(worker, [0] * requests)[:2], rel=0.05)


@pytest.mark.parametrize("worker", WORKERS)
@pytest.mark.parametrize("share", [pytest.param(0.2, marks=pytest.mark.slow), 0.8])
def test_requests_that_arrive_at_random_wait_as_on_the_scheduler(worker, share):
    queue = PoissonQueue(worker)
    qps = share * queue.highest_qps(LatencyTarget())
    assert queue.latency(qps) == pytest.approx(simulate(worker, poisson_arrivals_s(qps)), rel=0.35)


@pytest.mark.slow
@pytest.mark.parametrize("worker", WORKERS)
def test_the_scheduler_meets_a_target_somewhat_below_the_highest_qps_and_misses_it_above(worker):
    queue = PoissonQueue(worker)
    target = LatencyTarget(first_token_s=4 * queue.latency(0).first_token_s)
    qps = queue.highest_qps(target)
    below, above = (simulate(worker, poisson_arrivals_s(share * qps, 2000)) for share in (0.75, 1.25))
    assert target.share_taken(below) <= 1 < target.share_taken(above)


@pytest.mark.parametrize("seed", range(40))
def test_the_highest_qps_meets_its_target_and_a_looser_target_allows_no_less(seed):
    draw = random.Random(seed)
    tokens = 2 ** draw.randint(0, 12)
    step_s = draw.choice([mostly_fixed_s, mostly_per_row_s])
    lengths = [draw.choice([1, 2, draw.randint(1, 5000)]) for _ in range(2)]
    queue = PoissonQueue(Worker(step_s, tokens, draw.randint(1, tokens), *lengths))
    alone = queue.latency(0)
    targets = [LatencyTarget(k * alone.first_token_s, k * alone.between_tokens_s) for k in (0.9, 1.5, 4, 100)]
    rates = [queue.highest_qps(target) for target in [*targets, LatencyTarget()]]
    assert rates == sorted(rates)
    assert rates[0] == 0 < rates[1]
    assert all(
        target.share_taken(queue.latency(qps)) <= 1 for target, qps in zip(targets[1:], rates[1:-1], strict=True)
    )
