"""Only a request that was in the step of a worker that died is suspected, and one that kills workers is stopped."""

import contextlib
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.process.network import Address
from moesaic.router.client import MoesaicError
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.experts.worker import ExpertWorker
from tests.support.clusters import LOOPBACK, bits, start_cluster, wait_for
from tests.support.fragile import POISON, Fragile
from tests.support.raw_calls import call
from tests.support.scripted import FILLER, SECRET, Script
from tests.support.step_plans import PromptTracker

EXPERT_PROCESS = """
import pickle, sys
from moesaic.workers.experts.worker import ExpertWorker
print(ExpertWorker(*pickle.load(sys.stdin.buffer)).info.address.port, flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def frozen_router(cluster):
    stopped, thawed = threading.Event(), threading.Event()
    cluster.router._loop.call_soon_threadsafe(lambda: (stopped.set(), thawed.wait()))
    stopped.wait()
    try:
        yield
    finally:
        thawed.set()


def add_held_worker(cluster, **options):
    script = Script()
    script.hold()
    cluster.add_worker(script=script, **options)


def open_jobs(cluster):
    return sum(cluster.router.poll().open_jobs.values())


def test_three_of_four_workers_lost_at_once_cost_no_request(scripted):
    cluster = scripted(workers=0)
    for _ in range(4):
        add_held_worker(cluster)
    streams = [call(cluster, [5 + index], max_tokens=2, n=8) for index in range(8)]
    wait_for(lambda: open_jobs(cluster) == 64)
    with frozen_router(cluster):
        for service in cluster.services[:3]:
            service.close()
    wait_for(lambda: list(cluster.router.poll().open_jobs) == ["attention-3"])
    cluster.scripts[3].release()
    assert [len(list(stream)) for stream in streams] == [16] * 8


def test_requests_that_were_only_queued_on_two_killed_workers_still_run_together(scripted):
    cluster = scripted(workers=0)
    add_held_worker(cluster, max_running=4)
    streams = [call(cluster, [5 + index], max_tokens=1, n=100) for index in range(9)]
    for lost in (0, 1):
        wait_for(lambda lost=lost: cluster.router.poll().open_jobs.get(f"attention-{lost}") == 900)
        wait_for(lambda lost=lost: cluster.engines[lost].load.running)
        cluster.services[lost].close()
        wait_for(lambda: not cluster.router.poll().open_jobs)
        add_held_worker(cluster, max_running=64 if lost else 4)
    wait_for(lambda: open_jobs(cluster) == 900)
    cluster.scripts[2].release()
    assert [len(list(stream)) for stream in streams] == [100] * 9
    assert cluster.scripts[2].steps < 450


def test_a_router_that_freezes_three_times_during_one_prefill_blames_nobody(scripted):
    cluster = scripted(workers=0, timeout_s=0.3)
    add_held_worker(cluster, batch_tokens=1)
    [engine], stream = cluster.engines, call(cluster, [5] * 1000, max_tokens=1)
    for _ in range(3):
        wait_for(lambda: engine.load.running)
        with frozen_router(cluster):
            wait_for(lambda: not engine.load.running or cluster.script.allow(10))
    cluster.script.release()
    assert [reply.token_ids for reply in stream] == [[FILLER]]
    assert cluster.metric("interruptions_total") >= 3


def test_a_suspect_shares_no_step_with_another_routers_requests(scripted):
    first, second, fatal_batches = scripted(workers=0), scripted(workers=0), []
    for count in (1, 2, 3):
        second.addresses.clear()
        second.add_worker(script=Fragile(fatal_batches))
        if count == 1:
            innocent = call(second, [5])
        wait_for(lambda: second.scripts[-1].steps)
        first.router.set_workers({f"shared-{count}": second.services[-1].address}, [f"shared-{count}"])
        if count == 1:
            wait_for(lambda: first.client.status().ready)
            guilty = call(first, [POISON])
        wait_for(lambda count=count: len(fatal_batches) == count)
        wait_for(lambda count=count: first.metric("interruptions_total") == count)
    assert "ends the workers that run it" in guilty.details()
    assert fatal_batches == [[5, POISON], [5, POISON], [POISON]]
    assert not innocent.done()


@pytest.mark.slow
def test_a_request_that_kills_processes_the_moment_it_runs_is_stopped(scripted):
    cluster = scripted(workers=0)
    command = [sys.executable, "-m", "tests.support.crashing", SECRET, str(POISON), str(FILLER)]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(5)]
    for index, worker in enumerate(workers):
        cluster.enter_context(worker)
        cluster.serve_from(f"process-{index}", Address(LOOPBACK, int(worker.stdout.readline())))
    innocents = [call(cluster, [5 + index], max_tokens=300) for index in range(5)]
    with pytest.raises(MoesaicError, match="ends the workers that run it"):
        cluster.client.generate([POISON], max_tokens=1)
    assert [len(list(stream)) for stream in innocents] == [300] * 5
    assert [worker.poll() for worker in workers].count(-signal.SIGKILL) in (3, 4)


def link_only_to(cluster, name, address):
    cluster.workers["attention-0"].place({name: address}, place_experts({name: ""}, even_loads(3, 8)))


def before_each_step(monkeypatch, action):
    run = ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", lambda runner, plan: (action(plan), run(runner, plan))[1])


@pytest.mark.slow
def test_the_only_expert_worker_frozen_three_times_during_one_prefill_blames_nobody(tiny, monkeypatch):
    settings = {"experts.workers": 1, "peer_timeout_s": 1, "recovery_timeout_s": 120, "attention.prefix_cache": "false"}
    with (
        subprocess.Popen(
            [sys.executable, "-c", EXPERT_PROCESS], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as expert,
        start_cluster(tiny, settings) as cluster,
    ):
        expected = bits(cluster.client.generate([5] * 50, max_tokens=3, seed=1, logprobs=2))
        pickle.dump(
            (cluster.layout.first("expert").settings, cluster.layout.placement.held_by("expert-0")), expert.stdin
        )
        expert.stdin.flush()
        link_only_to(cluster, "frozen", Address(LOOPBACK, int(expert.stdout.readline())))
        wait_for(lambda: list(cluster.workers["attention-0"].measure().links) == ["frozen"])
        freezes = []

        def freeze(plan):
            if len(freezes) < 3:
                expert.send_signal(signal.SIGSTOP)
                freezes.append(threading.Timer(4.5, expert.send_signal, [signal.SIGCONT]))
                freezes[-1].start()

        before_each_step(monkeypatch, freeze)
        assert bits(cluster.client.generate([5] * 50, max_tokens=3, seed=1, logprobs=2)) == expected
        assert cluster.metric("interruptions_total") >= 3


@pytest.mark.slow
def test_a_request_that_kills_expert_workers_is_stopped(tiny, monkeypatch):
    with start_cluster(tiny, {"experts.workers": 1}) as cluster, ThreadPoolExecutor() as threads:
        experts, attention = [cluster.workers["expert-0"]], cluster.workers["attention-0"]

        killed, tracker = set(), PromptTracker()

        def kill(plan):
            if any(prompt.tokens[0] == POISON for prompt in tracker.prompts(plan)):
                experts[-1]._server.close()
                killed.add(experts[-1])
                for link in attention._experts.links:
                    link.await_end()

        before_each_step(monkeypatch, kill)
        guilty = threads.submit(cluster.client.generate, [POISON], max_tokens=1)
        for count in (1, 2, 3):
            wait_for(lambda count=count: len(killed) == count and not attention.measure().links)
            wait_for(lambda count=count: cluster.metric("interruptions_total") >= count)
            experts.append(ExpertWorker(cluster.layout.first("expert").settings, []))
            cluster.callback(experts[-1].close)
            link_only_to(cluster, f"expert-{count}", experts[-1].info.address)
        with pytest.raises(MoesaicError, match="ends the workers that run it"):
            guilty.result()
        assert len(killed) == 3
        assert cluster.client.generate([5], max_tokens=1).token_ids
