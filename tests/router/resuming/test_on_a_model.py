"""Streams of a real tiny model, cut between two routers that share its workers."""

import itertools
import pickle
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest

from moesaic.protos.worker_pb2 import ResumeToken
from moesaic.router.client import Client
from tests.router.resuming.relay import Relay, joined, second_router
from tests.support.chats import HELLO, TOOLS
from tests.support.checkpoints import write_granite
from tests.support.clusters import start_cluster
from tests.support.tokenizers import ids, write_chat_tokenizer

SETTINGS = {"max_model_len": 2048, "attention.routed_experts": True, "attention.max_batch_tokens": 16}
PROMPT = list(range(5, 75))
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 9}
REQUESTS = {
    "penalties": {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1, "logprobs": 2},
    "scores": {"prompt_logprobs": 2, "return_token_ids": True, "n": 2},
    "experts": {"return_routed_experts": True, "return_token_ids": True, "n": 2},
    "answers that end early": {"n": 4, "stop_token_ids": list(range(0, 250, 5)), "min_tokens": 2},
    "a schema": {"json_schema": NUMBERS, "logprobs": 1, "n": 2},
    "rules": {"allowed_token_ids": [70, 71, 72], "bad_words": ["ef"]},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = write_chat_tokenizer(write_granite(tmp_path_factory.mktemp("resuming")), "hermes", thinks=True)
    with start_cluster(folder, SETTINGS) as cluster:
        cluster.other = second_router(cluster, cluster.layout.router)
        yield cluster


@pytest.fixture
def cut_client(cluster):
    """Each of its calls is cut after one reply."""
    with (
        Relay(cluster.address, itertools.repeat(1)) as first,
        Relay(cluster.other.address, itertools.repeat(1)) as second,
        Client([first.address, second.address]) as client,
    ):
        client.requests = second.requests
        yield client


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_that_is_cut_after_every_reply_has_the_same_bits(cluster, cut_client, name):
    options = {"seed": 3, "max_tokens": 10} | REQUESTS[name]
    got = joined(cut_client.stream(PROMPT, cache_salt=name, **options))
    assert got == joined(cluster.client.stream(PROMPT, **options))
    received = [request.resume.answers[0] for request in cut_client.requests]
    if name == "scores":
        assert any(0 < answer.prompt_logprobs < len(PROMPT) for answer in received)
    if name == "experts":
        assert any(0 < answer.routed_tokens < len(PROMPT) for answer in received)
    if name == "answers that end early":
        assert len({len(answer.token_ids) for answer in got}) > 1


def test_a_budget_ends_the_thoughts_and_a_call_follows_wherever_the_cuts_are(cluster, cut_client):
    options = {"seed": 3, "max_tokens": 60, "thinking_token_budget": 5, "template_options": {"force": True}}
    options |= {"tools": TOOLS[1:], "tool_choice": "required", "logit_bias": dict.fromkeys(ids(*" \t\r\n"), -100)}
    [answer] = joined(cut_client.stream(HELLO, **options))
    assert [answer] == joined(cluster.client.stream(HELLO, **options))
    assert (answer.usage.reasoning_tokens, answer.tool_calls[0].name) == (6, "ping")


def test_a_stream_without_a_seed_keeps_the_one_that_it_was_given(cluster, cut_client):
    got = joined(cut_client.stream(PROMPT, max_tokens=10, ignore_eos=True))
    seed = ResumeToken.FromString(cut_client.requests[0].resume.token).seed
    assert got == joined(cluster.client.stream(PROMPT, max_tokens=10, ignore_eos=True, seed=seed))


@pytest.fixture
def router_process(cluster):
    root = Path(__file__).parents[3]
    command = [sys.executable, "-m", "tests.router.resuming.router_process"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root) as child:
        try:
            pickle.dump((cluster.layout.router, cluster.addresses), child.stdin)
            child.stdin.flush()
            yield types.SimpleNamespace(child=child, address=child.stdout.readline().decode().strip())
        finally:
            child.kill()


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_stream_survives_its_routers_process(cluster, router_process, fault):
    options = {"seed": 3, "max_tokens": 300, "ignore_eos": True, "logprobs": 1}
    expected = joined(cluster.client.stream(PROMPT, **options))
    with Relay(cluster.address) as second, Client([router_process.address, second.address]) as client:
        stream = client.stream(PROMPT, **options)
        first = next(stream)
        router_process.child.send_signal(fault)
        assert joined([first, *stream]) == expected
        assert [request.HasField("resume") for request in second.requests] == [True]
