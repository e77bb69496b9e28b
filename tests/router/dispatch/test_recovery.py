"""What a router does when attention workers are lost, full or draining, and when another router fails."""

import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import StrandedError
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.process.network import SECRET_KEY, Address
from moesaic.protos.worker_pb2 import Command, Job
from moesaic.protos.worker_pb2_grpc import AttentionWorkerStub
from moesaic.router.client import Client, MoesaicError, OverloadedError, UnavailableError
from tests.support.clusters import LOOPBACK, wait_for
from tests.support.fragile import POISON, Fragile
from tests.support.raw_calls import call, health
from tests.support.scripted import FILLER, SECRET, Script, ScriptedCluster


def started_stream(cluster, script, prompt=(5,), **options):
    """A stream that has its first token, and whose worker then stands still."""
    script.hold()
    script.allow(1)
    stream = cluster.client.stream(list(prompt), **{"max_tokens": 20} | options)
    next(stream)
    return stream


def test_a_lost_workers_streams_go_on_elsewhere_past_a_full_queue(scripted):
    cluster = scripted(workers=2, max_requests=2, max_jobs=1)
    streams = [started_stream(cluster, script, [token]) for script, token in zip(cluster.scripts, (5, 6), strict=True)]
    cluster.services[0].close()
    wait_for(lambda: cluster.metric("interruptions_total") == 1)
    for script in cluster.scripts:
        script.release()
    for replies in map(list, streams):
        assert (len(replies), replies[-1].usage.completion_tokens) == (19, 20)
    assert cluster.metric("prompt_tokens_total") == 2
    wait_for(lambda: not cluster.engines[0].load.used_blocks)  # it drops a lost router's jobs


def test_a_lost_workers_streams_go_to_another_group_though_it_is_busier(scripted):
    cluster = scripted(workers=0)
    cluster.groups = {"attention-0": 0, "attention-1": 1, "attention-2": 0}
    streams = []
    for number in range(3):
        cluster.add_worker()
        if number < 2:
            streams.append(started_stream(cluster, cluster.scripts[number], [5 + number]))
    cluster.services[0].close()
    wait_for(lambda: cluster.router.poll().open_jobs == {"attention-1": 2, "attention-2": 0})
    cluster.scripts[1].release()
    assert [len(list(stream)) for stream in streams] == [19, 19]


def test_without_a_sibling_old_and_new_requests_wait_and_health_is_red(scripted):
    cluster = scripted()
    old = started_stream(cluster, cluster.script)
    cluster.services[0].close()
    wait_for(lambda: health(cluster) == (False, False))
    new, left = call(cluster, [6], max_tokens=3), call(cluster, [7])
    wait_for(lambda: cluster.metric("num_requests_waiting") == 3)
    left.cancel()
    wait_for(lambda: cluster.metric("num_requests_waiting") == 2)
    cluster.add_worker()
    assert (len(list(old)), len(list(new))) == (19, 3)
    wait_for(lambda: health(cluster) == (True, True))


def test_a_stream_that_no_worker_takes_ends_in_an_error_and_frees_its_place(scripted):
    cluster = scripted(max_requests=1, router={"recovery_timeout_s": 0.2})
    cluster.script.hold()
    cluster.script.allow(1)
    events = cluster.openai().completions.create(model="scripted", prompt="a", stream=True)
    next(events)
    cluster.services[0].close()
    with pytest.raises(Exception, match=r"no worker could take the request within 0\.2 s: .*attention-0 was lost"):
        list(events)
    cluster.add_worker()
    assert cluster.client.generate("a", max_tokens=1).token_ids == [FILLER]


def add_fragile_worker(cluster, fatal_batches):
    """It runs nothing until the test has seen it in service."""
    script = Fragile(fatal_batches)
    script.may_run.clear()
    cluster.add_worker(script=script)
    script.may_run.set()


def test_a_request_that_kills_workers_is_tried_alone_and_then_fails_alone(scripted):
    cluster, fatal_batches = scripted(workers=0), []
    cluster.add_worker(script=Fragile(fatal_batches))
    innocents = [call(cluster, [token], max_tokens=3000) for token in (5, 6)]
    wait_for(lambda: len(cluster.script.prompts) == 2)
    with ThreadPoolExecutor() as threads:
        guilty = threads.submit(cluster.client.generate, [POISON])
        for count in (1, 2, 3):
            wait_for(lambda count=count: len(fatal_batches) == count and not cluster.client.status().ready)
            add_fragile_worker(cluster, fatal_batches)
        with pytest.raises(MoesaicError, match=r"ends the workers that run it, even alone: .*a crash"):
            guilty.result()
    assert fatal_batches[2:] == [[POISON]]
    assert [len(list(stream)) for stream in innocents] == [3000] * 2


def test_a_stranded_worker_hands_its_requests_back(scripted):
    class Strands(Script):
        def run(self, chunks):
            if self.steps == 3:
                raise StrandedError("it reaches no expert worker")
            return super().run(chunks)

    cluster = scripted(workers=0)
    cluster.add_worker(script=Strands())
    cluster.add_worker()
    assert len(cluster.client.generate([5], max_tokens=10).token_ids) == 10
    assert [script.steps for script in cluster.scripts] == [3, 7]


def test_one_outage_of_the_experts_is_not_held_against_a_request_at_each_worker(scripted):
    class Stranded(Script):
        def run(self, chunks):
            if len(outages) < 4:
                outages.append(self)
                raise StrandedError("it reaches no expert worker")
            return super().run(chunks)

    cluster, outages = scripted(workers=0), []
    for _ in range(3):
        cluster.add_worker(script=Stranded())
    assert len(cluster.client.generate([5], max_tokens=10).token_ids) == 10


def test_a_suspect_gets_its_trial_though_no_worker_is_ever_idle(scripted):
    cluster, fatal_batches = scripted(workers=0), []
    for _ in range(2):
        cluster.add_worker(script=Fragile(fatal_batches))
    cluster.add_worker()
    cluster.router.set_workers(cluster.addresses, ["attention-2"])
    endless = cluster.client.stream([5], ignore_eos=True)
    next(endless)
    cluster.router.set_workers(cluster.addresses, cluster.addresses)
    assert len(cluster.client.generate([POISON], max_tokens=3, timeout_s=30).token_ids) == 3
    assert (len(fatal_batches), cluster.metric("interruptions_total")) == (2, 2)
    endless.close()


def test_only_workers_in_service_get_new_requests(scripted):
    cluster = scripted(workers=2)
    draining = started_stream(cluster, cluster.script)
    cluster.router.set_workers(cluster.addresses, ["attention-1"])
    for _ in range(3):
        cluster.client.generate([5], max_tokens=1)
    cluster.script.release()
    assert len(list(draining)) == 19
    assert [len(script.prompts) for script in cluster.scripts] == [1, 3]


def test_a_worker_that_never_answers_is_reported_and_not_used(scripted):
    cluster = scripted(workers=0, timeout_s=0.3)
    with socket.create_server((LOOPBACK, 0)) as mute:
        cluster.router.set_workers({"mute": Address(*mute.getsockname())}, ["mute"])
        assert "silent for 0.3 s" in wait_for(lambda: cluster.router.poll().troubles)["mute"]
    assert health(cluster) == (False, False)


def test_a_worker_bounds_its_queue_over_all_routers(scripted):
    first, second = scripted(max_jobs=1), scripted(workers=0)
    second.serve_from("attention-0", first.services[0].address)
    endless = call(first, [5])
    wait_for(lambda: first.script.prompts)
    with pytest.raises(OverloadedError, match="the worker's queue is full"):
        second.client.generate("a")
    endless.cancel()
    first.wait_until_idle()
    assert second.client.generate("a", max_tokens=1).token_ids == [FILLER]


def test_a_frozen_router_loses_its_jobs_and_stalls_no_other(scripted):
    cluster, commands = scripted(timeout_s=1), queue.SimpleQueue()
    commands.put(Command(start=Job(prompt=[5], sampling=Sampling(max_tokens=10_000))))
    with grpc.insecure_channel(str(cluster.services[0].address)) as channel:
        frozen = AttentionWorkerStub(channel).Run(iter(commands.get, None), metadata=[(SECRET_KEY, SECRET)])
        wait_for(lambda: cluster.script.prompts)
        assert len(cluster.client.generate("a", max_tokens=200).token_ids) == 200
        cluster.wait_until_idle()
        with pytest.raises(grpc.RpcError):
            list(frozen)
        commands.put(None)


def test_a_drain_refuses_new_requests_and_waits_for_open_ones(scripted):
    cluster = scripted()
    stream = started_stream(cluster, cluster.script)
    with ThreadPoolExecutor() as threads:
        drained = threads.submit(cluster.router.drain, 60)
        wait_for(lambda: health(cluster) == (False, False))
        with pytest.raises(UnavailableError, match="stopping"):
            cluster.client.generate("a")
        assert not drained.done()
        cluster.script.release()
        assert len(list(stream)) == 19


def test_a_drain_ends_at_its_timeout_though_a_request_is_open(scripted):
    cluster = scripted()
    stream = started_stream(cluster, cluster.script)
    cluster.router.drain(0.05)
    cluster.script.release()
    assert len(list(stream)) == 19


def test_refused_requests_count_as_load_and_hold_no_place(scripted):
    cluster = scripted(max_requests=1)
    stream = started_stream(cluster, cluster.script)
    for _ in range(5):
        with pytest.raises(OverloadedError):
            cluster.client.generate("a")
    cluster.script.release()
    list(stream)
    cluster.client.generate("a", max_tokens=1)
    wait_for(lambda: [(own.offered, own.finished) for own in cluster.router.poll().deployments.values()] == [(7, 2)])


class TestFallback:
    @pytest.fixture
    def pair(self, scripted, folder, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr("tests.support.scripted.MODEL", "smaller")
            other = ScriptedCluster(folder)
        with other:
            yield scripted(workers=0, router={"fallback": FallbackSettings(other.address)}), other

    def test_it_answers_under_its_own_name_until_this_cluster_can(self, pair):
        cluster, _ = pair
        messages = [{"role": "user", "content": "hi"}]
        for name in ("smaller", "scripted"):
            assert cluster.client.generate("a", max_tokens=2).model == name
            reply = cluster.openai().chat.completions.create(model="scripted", messages=messages, max_tokens=3)
            assert (reply.model, reply.usage.completion_tokens) == (name, 3)
            cluster.add_worker()
        assert cluster.metric("forwarded_requests_total") == 2

    def test_it_is_asked_for_its_own_model_and_its_deployments_are_not_shown(self, pair, scripted):
        reply = pair[0].client.generate("a", max_tokens=1, model="scripted")
        assert (reply.model, reply.deployment, reply.resume_token) == ("smaller", "", b"")
        wrong = scripted(workers=0, router={"fallback": FallbackSettings(pair[1].address, model="absent")})
        with pytest.raises(UnavailableError, match="absent"):
            wrong.client.generate("a", max_tokens=1)

    def test_token_ids_stay_here_and_a_cancel_is_passed_on(self, pair):
        cluster, other = pair
        with pytest.raises(UnavailableError, match="still starting"):
            cluster.client.generate([5])
        stream = cluster.client.stream("a")
        next(stream)
        stream.close()
        wait_for(lambda: other.metric("requests_total", outcome="cancelled") == 1)

    def test_a_request_is_passed_on_only_once(self, pair, scripted):
        outer = scripted(workers=0, router={"fallback": FallbackSettings(pair[0].address)})
        with pytest.raises(UnavailableError, match=r"its fallback at .* says: the cluster is still starting"):
            outer.client.generate("a")

    def test_a_request_that_it_does_not_take_counts_once_against_a_rate_limit(self, pair, scripted):
        pair[1].router.drain(0)
        tenants = (Tenant("ann", "ann-key-1", requests_per_minute=1),)
        cluster = scripted(router={"fallback": FallbackSettings(pair[1].address), "tenants": tenants})
        cluster.services[0].close()
        wait_for(lambda: health(cluster) == (False, False))
        with Client(cluster.address, api_key="ann-key-1") as client, ThreadPoolExecutor() as threads:
            waiting = threads.submit(client.generate, "a", max_tokens=1)
            wait_for(lambda: waiting.done() or cluster.client.status().requests_waiting)
            cluster.add_worker()
            assert waiting.result().model == "scripted"

    def test_a_request_waits_here_if_the_fallback_is_down_too(self, pair):
        cluster, other = pair
        other.router.drain(0)
        cluster.add_worker()
        cluster.services[0].close()
        wait_for(lambda: health(cluster) == (False, False))
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(cluster.client.generate, "a", max_tokens=1)
            wait_for(lambda: cluster.metric("num_requests_waiting") == 1)
            cluster.add_worker()
            assert waiting.result().model == "scripted"
