"""Clients that leave, stall or crowd in, and workers that are slow or lost."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from moesaic.router.client import DeadlineExceededError, InvalidRequestError, OverloadedError, UnavailableError
from moesaic.router.dispatch import backlog
from tests.support.clusters import wait_for
from tests.support.raw_calls import call, health
from tests.support.scripted import FILLER

SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]  # gRPC reads little ahead


def step_until(cluster, condition):
    wait_for(lambda: condition() or cluster.script.allow(1))


def leave_by_cancel(cluster, prompt):
    return call(cluster, prompt).cancel


def leave_by_deadline(cluster, prompt):
    doomed = call(cluster, prompt, timeout=1.5)
    return lambda: wait_for(lambda: cluster.metric("requests_total", outcome="cancelled") and doomed)


def leave_by_dying(cluster, prompt):
    code = f"from moesaic.router.client import Client; Client({cluster.address!r}).generate({prompt})"
    process = subprocess.Popen([sys.executable, "-c", code])
    return lambda: (process.kill(), process.wait())


@pytest.mark.parametrize("join", [leave_by_cancel, leave_by_deadline, leave_by_dying])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_all_it_held(scripted, phase, join):
    cluster = scripted(batch_tokens=1, max_running=1)
    cluster.script.hold()
    [engine], ahead = cluster.engines, int(phase == "queued")
    if ahead:
        blocker = call(cluster, [6])
        wait_for(lambda: engine.load.running)
    leave = join(cluster, [5] * (1 if phase == "decode" else 5000))
    step_until(cluster, lambda: engine.load.waiting if ahead else engine.load.running)
    if phase == "decode":
        step_until(cluster, lambda: cluster.script.prompts)

    leave()
    wait_for(lambda: cluster.metric("requests_total", outcome="cancelled") == 1)
    step_until(cluster, lambda: engine.load.running + engine.load.waiting == ahead)
    assert len(cluster.script.prompts) == (phase != "prefill")  # it left in the phase that was meant
    if ahead:
        blocker.cancel()
    cluster.script.release()
    cluster.wait_until_idle()


def test_a_deadline_is_a_typed_error(scripted):
    cluster = scripted()
    cluster.script.hold()
    with pytest.raises(DeadlineExceededError):
        cluster.client.generate("a", timeout_s=0.1)


def test_a_full_queue_refuses_and_then_recovers(scripted):
    cluster = scripted(max_requests=3, max_running=1)
    cluster.script.hold()
    admitted = [call(cluster, [5], max_tokens=200) for _ in range(3)]
    step_until(cluster, lambda: cluster.metric("num_requests_waiting") == 2)
    with pytest.raises(OverloadedError, match=r"router\.max_requests is 3") as refusal:
        cluster.client.generate("a")
    assert refusal.value.__cause__.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    cluster.script.release()
    assert [len(list(stream)) for stream in admitted] == [200] * 3
    assert len(list(cluster.client.stream("a", n=3, max_tokens=1))) == 3


def test_a_huge_prompt_holds_up_neither_small_ones_nor_health(scripted):
    cluster = scripted(context=2 << 20)  # the prompt is refused only once this many of its tokens are counted
    with ThreadPoolExecutor() as threads:
        huge = threads.submit(cluster.client.generate, "a b" * (2 << 20))
        served = 0
        while not huge.done():
            assert cluster.client.generate("a", max_tokens=2).token_ids == [FILLER] * 2
            assert health(cluster) == (True, True)
            served += 1
    assert isinstance(huge.exception(), InvalidRequestError)
    assert served > 10


def test_a_worker_in_a_long_step_is_not_declared_dead(scripted):
    cluster = scripted(timeout_s=0.5)
    cluster.script.hold()
    stream = call(cluster, [5], max_tokens=1)
    time.sleep(1.5)  # the step itself
    assert health(cluster) == (True, True)
    cluster.script.release()
    assert next(stream).token_ids == [FILLER]


def test_a_reader_that_stops_stalls_nobody_and_is_cut_off(scripted, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 1 << 20)
    cluster = scripted()
    stalled = call(cluster, [5], options=SMALL_WINDOW, logprobs=20, n=4)
    wait_for(lambda: cluster.script.prompts)
    assert len(cluster.client.generate("a", max_tokens=500).token_ids) == 500
    cluster.wait_until_idle()
    with pytest.raises(grpc.RpcError, match="1 MiB behind"):
        list(stalled)
    assert stalled.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_finished_request_leaves_the_queue_though_its_client_reads_nothing(scripted):
    cluster = scripted(max_requests=1)
    stalled = call(cluster, [5], options=SMALL_WINDOW, logprobs=20, max_tokens=600)
    wait_for(lambda: cluster.metric("e2e_request_latency_seconds_count"))
    assert cluster.metric("requests_total", outcome="length") == 0  # so the router still holds some of its replies
    assert cluster.client.generate("a", max_tokens=1).token_ids
    assert len(list(stalled)) == 600


def test_health_is_green_only_while_a_token_can_be_produced(scripted):
    cluster = scripted(workers=0)
    assert health(cluster) == (False, False)
    with pytest.raises(UnavailableError, match="still starting"):
        cluster.client.generate("a")
    cluster.add_worker()
    wait_for(lambda: health(cluster) == (True, True))
    cluster.engines[0].fail("its experts are gone")
    wait_for(lambda: health(cluster) == (False, False))
    with pytest.raises(UnavailableError, match="attention-0 cannot serve: its experts are gone"):
        cluster.client.generate("a")
