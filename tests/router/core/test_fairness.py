"""What one request may cost the others: its many answers, its grammar, and the replies that it leaves unread."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import llguidance
import pytest

from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.router.client import InvalidRequestError
from moesaic.workers.attention.engine import Engine
from tests.support.clusters import bits, start_cluster, wait_for
from tests.support.raw_calls import call

SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 40}
OPTIONS = {"json_schema": SCHEMA, "max_tokens": 12, "seed": 3, "logprobs": 2, "frequency_penalty": 0.5}


def test_the_answers_to_a_prompt_share_it_in_router_wire_and_worker_also_when_resumed(scripted, monkeypatch):
    sizes, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *given: (sizes.append(given[2].ByteSize()), submit(*given)))
    cluster = scripted(batch_tokens=8192, max_running=2)
    cluster.script.hold()
    tracemalloc.start()
    try:
        stream = call(cluster, [5] * 20_000, n=64, max_tokens=1, logit_bias=dict.fromkeys(range(200), 1))
        [engine] = cluster.engines
        wait_for(lambda: engine.load.running + engine.load.waiting + engine._inbox.qsize() >= 64)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    cluster.services[0].close()
    cluster.add_worker(batch_tokens=8192)
    assert sorted(reply.index for reply in stream) == list(range(64))
    assert sum(sizes) < 3 * 20_000
    assert held_bytes < 64 * 20_000 * 4


def test_unread_replies_have_a_total_bound_and_the_client_furthest_behind_is_cut_off(scripted, monkeypatch):
    monkeypatch.setattr("moesaic.router.dispatch.backlog.MAX_TOTAL_BYTES", 1 << 20)
    cluster = scripted()
    stalled = [call(cluster, [5], options=[("grpc.http2.bdp_probe", 0)], logprobs=20, n=50, max_tokens=70)]
    wait_for(lambda: cluster.metric("e2e_request_latency_seconds_count") == 1)
    stalled.append(call(cluster, [6], options=[("grpc.http2.bdp_probe", 0)], logprobs=20, n=50, max_tokens=35))
    wait_for(lambda: cluster.metric("e2e_request_latency_seconds_count") == 2)
    with pytest.raises(grpc.RpcError, match="1 MiB of replies unread"):  # though it had finished
        list(stalled[0])
    assert len(list(stalled[1])) == 50 * 35
    wait_for(lambda: not cluster.router._router._backlogs.size_bytes)


class Panic(BaseException):
    """As pyo3's is."""


@pytest.fixture(scope="module")
def cluster(tiny):
    with start_cluster(tiny) as cluster:
        yield cluster


@pytest.fixture
def pair(tiny):
    """Two attention workers, of which the first is in service."""
    with start_cluster(tiny, {"attention.workers": 2}) as cluster:
        cluster.router.set_workers(cluster.addresses, ["attention-0"])
        yield cluster


@pytest.fixture
def hooks(monkeypatch):
    """Functions that the worker's real matchers call first. Each test's schema must be new to the worker's cache."""
    hooks, real = {}, llguidance.LLMatcher

    class Matcher:
        def __init__(self, matcher):
            self._matcher = matcher

        def __getattr__(self, name):
            hooks.get(name, lambda: None)()
            return getattr(self._matcher, name)

        def deep_copy(self):
            hooks.get("compile", lambda: None)()
            return Matcher(self._matcher.deep_copy())

    class Matchers(type):
        def __call__(cls, *given, **options):
            return Matcher(real(*given, **options))

        def __getattr__(cls, name):
            return getattr(real, name)

    monkeypatch.setattr(llguidance, "LLMatcher", Matchers("LLMatcher", (), {}))
    return hooks


def options_with_new_schema(request):
    return OPTIONS | {"json_schema": SCHEMA | {"maxItems": 50 + sum(request.node.name.encode()) % 200}}


def block_once(hooks, name, after=0):
    """Returns two events: that the call is blocked, and that it may go on."""
    is_blocked, may_go_on, calls = threading.Event(), threading.Event(), []

    def hook():
        calls.append(name)
        if len(calls) == after + 1:
            is_blocked.set()
            may_go_on.wait(60)

    hooks[name] = hook
    return is_blocked, may_go_on, calls


@pytest.mark.parametrize(("slow", "after"), [("compile", 0), ("compute_bitmask", 0), ("compute_bitmask", 5)])
def test_a_slow_grammar_holds_up_only_its_own_request_and_changes_no_bits(cluster, hooks, request, slow, after):
    options, prompt = options_with_new_schema(request), [7] * 40
    is_blocked, may_go_on, _ = block_once(hooks, slow, after)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(cluster.client.generate, prompt, **options)
        try:
            assert is_blocked.wait(30)
            assert len(cluster.client.generate(prompt, max_tokens=3, ignore_eos=True, timeout_s=15).token_ids) == 3
            assert cluster.client.generate(prompt, **OPTIONS, timeout_s=15).text.lstrip().startswith("[")
            assert not held.done()
        finally:
            may_go_on.set()
    assert bits(held.result()) == bits(cluster.client.generate(prompt, **options))


@pytest.mark.parametrize("broken", ["compile", "compute_bitmask", "consume_token"])
def test_a_panic_in_a_grammar_fails_only_its_request_as_invalid(cluster, hooks, request, broken):
    def panic():
        raise Panic("index out of bounds\nand a backtrace")

    hooks[broken] = panic
    with pytest.raises(InvalidRequestError, match=r"could not be enforced: index out of bounds$"):
        cluster.client.generate([7], **options_with_new_schema(request), timeout_s=15)
    hooks.clear()
    assert cluster.client.generate([7], **OPTIONS).token_ids
    assert not cluster.metric("interruptions_total")


def test_the_masks_of_a_client_that_has_left_are_not_computed(cluster, hooks):
    is_blocked, may_go_on, calls = block_once(hooks, "compute_bitmask")
    request = GenerateRequest(token_ids=[7], json_schema='{"type": "array", "minItems": 3}', sampling=Sampling(n=16))
    with grpc.insecure_channel(cluster.address) as channel:
        stream = InferenceStub(channel).Generate(request)
        try:
            assert is_blocked.wait(30)
            stream.cancel()
            cluster.wait_until_idle()
        finally:
            may_go_on.set()
    wait_for(lambda: not cluster.workers["attention-0"]._engine._masks._threads.usual_masks._queues)
    assert len(calls) == 1


def test_answers_that_share_a_prompt_and_await_masks_keep_their_bits_when_their_worker_is_lost(pair, hooks, request):
    cluster = pair
    options = options_with_new_schema(request) | {"n": 3, "repetition_penalty": 1.3, "logit_bias": {20: 2}}

    def answers():
        replies = list(cluster.client.stream([7] * 40, **options))
        return [[bits(reply) for reply in replies if reply.index == index] for index in range(3)]

    expected = answers()
    is_blocked, may_go_on, _ = block_once(hooks, "compute_bitmask", after=10)
    with ThreadPoolExecutor() as threads:
        resumed = threads.submit(answers)
        try:
            assert is_blocked.wait(30)
            cluster.router.set_workers(cluster.addresses, ["attention-1"])
            cluster.workers["attention-0"]._service.close()
            assert resumed.result() == expected
        finally:
            may_go_on.set()
    assert cluster.metric("interruptions_total") == 3
