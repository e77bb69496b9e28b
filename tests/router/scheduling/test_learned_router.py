"""`router.scheduling: learned` in a real router, with real queues."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from moesaic.workers.attention.execution.runner import ModelRunner
from tests.support.clusters import bits, start_cluster, wait_for
from tests.support.exactness import REQUESTS, one_by_one
from tests.support.scripted import ScriptedCluster

LEARNED = {"scheduling": "learned"}


def placer(cluster):
    return cluster.router._catalog.default.assigner.placer


def teach(cluster):
    for number in range(60):
        cluster.client.generate([number, 1], max_tokens=40 if number % 2 else 1)
    assert placer(cluster).learned.is_trusted


def order_of_service(cluster, requests):
    """They arrive in this order, behind one that holds the only place."""
    cluster.script.hold()
    cluster.script.prompts.clear()
    with ThreadPoolExecutor(len(requests) + 1) as threads:
        for number, options in enumerate([{"max_tokens": 1}, *requests]):
            threads.submit(cluster.client.generate, [number, 2], **options)
            wait_for(lambda number=number: cluster.engines[0].jobs_submitted % 60 == number + 1)
        cluster.script.release()
    return [prompt[0] for prompt in cluster.script.prompts[1:]]


def test_cheap_requests_pass_costly_ones_but_not_those_with_a_better_priority(tiny):
    requests = [
        {"max_tokens": 40},
        {"max_tokens": 1, "priority": 1},
        {"max_tokens": 1},
        {"max_tokens": 40, "priority": -1},
    ]
    with ScriptedCluster(tiny, router=LEARNED, max_running=1) as cluster:
        teach(cluster)
        assert order_of_service(cluster, requests) == [4, 3, 1, 2]
        assert not placer(cluster).learned._open


def test_until_it_has_learned_the_order_is_that_of_arrival(tiny):
    with ScriptedCluster(tiny, router=LEARNED, max_running=1) as cluster:
        assert order_of_service(cluster, [{"max_tokens": 40}, {"max_tokens": 1}]) == [1, 2]


def test_it_measures_steps_and_links_and_shows_its_state(tiny):
    with ScriptedCluster(tiny, router=LEARNED, timeout_s=2) as cluster:
        teach(cluster)
        [stream] = placer(cluster)._pool.streams.values()
        wait_for(lambda: 0 < stream.offer(0).speed.round_trip_s < 2 and stream.offer(0).speed.decode_step_s(1))
        labels = {"deployment": "scripted@1"}
        assert cluster.metric("scheduler_learned", **labels) == 1
        assert cluster.metric("scheduler_accuracy", **labels) > 0.9


def test_bits_stay_and_a_lost_workers_answers_are_placed_again(tiny, monkeypatch):
    expected = one_by_one(tiny, REQUESTS)
    with start_cluster(tiny, {"router.scheduling": "learned", "attention.workers": 2}) as cluster:
        teach(cluster)
        steps, run = itertools.count(1), ModelRunner.run

        def fail_in_third_step(runner, plan):
            if next(steps) == 3:
                raise RuntimeError("it dies")
            return run(runner, plan)

        monkeypatch.setattr(ModelRunner, "run", fail_in_third_step)
        assert list(map(bits, cluster.generate_all(REQUESTS))) == expected
        assert cluster.metric("interruptions_total")
        assert not placer(cluster).learned._work
