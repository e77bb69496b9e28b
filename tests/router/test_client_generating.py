"""What both clients can do beyond one answer to one prompt."""

import asyncio
import contextlib
import inspect
import socket
import struct

import numpy as np
import pytest

from moesaic.protos.contracts.tenants import Tenant
from moesaic.router.client import (
    AsyncClient,
    AuthenticationError,
    Client,
    DeadlineExceededError,
    GenerateReply,
    InvalidRequestError,
    UnavailableError,
    routed_experts,
)
from moesaic.router.clients.answers import AnswerJoiner
from tests.support.clusters import LOOPBACK, start_cluster, wait_for


class Awaited:
    """An `AsyncClient` that is called like a `Client`."""

    def __init__(self, address, **options):
        async def create():
            return AsyncClient(address, **options)

        self._runner = asyncio.Runner()
        self._client = self._runner.run(create())

    def __getattr__(self, name):
        return lambda *arguments, **options: self._runner.run(getattr(self._client, name)(*arguments, **options))

    def close(self):
        with self._runner:
            self._runner.run(self._client.close())


@pytest.fixture(params=[Client, Awaited])
def connect(request):
    with contextlib.ExitStack() as stack:
        yield lambda address, **options: stack.enter_context(contextlib.closing(request.param(address, **options)))


@pytest.fixture(scope="module")
def real(tiny):
    with start_cluster(tiny) as cluster:
        yield cluster


def test_both_clients_have_the_same_methods_and_arguments():
    def methods(kind):
        public = [name for name in vars(kind) if not name.startswith("_")]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in public}

    assert methods(Client) == methods(AsyncClient)


@pytest.mark.parametrize("concurrency", [1, 64])
def test_several_answers_to_several_prompts_are_those_of_http(real, connect, concurrency):
    prompts, options = ["one", "another", "a third"], {"n": 2, "seed": 3, "max_tokens": 6, "logprobs": 0}
    model = real.client.describe().name
    expected = real.openai().completions.create(model=model, prompt=prompts, **options)
    answers = connect(real.address).generate_many(prompts, concurrency=concurrency, **options)
    assert [(own.index, own.text) for own in answers] == [(own.index, own.text) for own in expected.choices]
    assert len({tuple(answer.token_ids) for answer in answers}) == 6
    assert {answer.model for answer in answers} == {model}
    assert [answer.HasField("usage") for answer in answers] == [True, False] * 3
    assert sum(answer.usage.completion_tokens for answer in answers) == expected.usage.completion_tokens


def test_a_prompts_scores_are_those_of_http(real, connect):
    options = {"model": real.client.describe().name, "echo": True, "max_tokens": 0, "logprobs": 2}
    expected = real.openai().completions.create(prompt="hello", **options).choices[0].logprobs.token_logprobs
    client = connect(real.address)
    first, *scores = client.score("hello", prompt_logprobs=2)
    assert not first.HasField("logprob")
    assert [entry.logprob for entry in scores] == pytest.approx(expected[1:])
    assert {len(entry.top) for entry in scores} == {2}
    assert [entry.token_id for entry in client.score("hello")] == client.tokenize("hello")


def test_a_prompt_that_fails_cancels_the_others_and_starts_no_more(scripted, connect):
    cluster = scripted()
    cluster.script.hold()
    with pytest.raises(InvalidRequestError, match="token"):
        connect(cluster.address).generate_many([[5], [10**6], [6]], concurrency=2)
    cluster.script.release()
    cluster.wait_until_idle()
    assert [6] not in cluster.script.prompts


def test_the_timeout_covers_prompts_that_wait_for_their_turn(scripted, connect):
    client = connect(scripted().address)
    with pytest.raises(DeadlineExceededError):
        client.generate_many([[5]] * 2000, concurrency=1, max_tokens=20, timeout_s=0.2)


def test_a_request_id_is_chosen_or_read_also_from_an_error(scripted, connect):
    cluster = scripted()
    client, ids = connect(cluster.address), []
    client.generate("a", max_tokens=1, request_id="mine", on_request_id=ids.append)
    client.generate_many(["a", "b"], max_tokens=1, on_request_id=ids.append)
    assert ids[0] == "mine"
    assert len(set(ids)) == 3

    with pytest.raises(InvalidRequestError) as refused:
        client.generate("a", max_tokens=0, request_id="refused", on_request_id=ids.append)
    assert refused.value.request_id == "refused"
    with pytest.raises(InvalidRequestError) as refused:
        client.detokenize([10**6])
    assert refused.value.request_id

    cluster.script.hold()
    with pytest.raises(DeadlineExceededError) as late:
        client.generate("a", timeout_s=0.5, on_request_id=ids.append)
    assert [late.value.request_id] == ids[3:]
    wait_for(lambda: not any(cluster.router.poll().open_jobs.values()))


def test_an_error_that_no_router_sent_has_no_request_id(connect):
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        with pytest.raises(UnavailableError) as failure:
            connect(f"{LOOPBACK}:{unused.getsockname()[1]}").generate("a", on_request_id=pytest.fail)
    assert failure.value.request_id is None


def test_the_key_in_the_environment_is_used_unless_another_is_given(scripted, connect, monkeypatch):
    cluster = scripted(router={"tenants": (Tenant("ann", "ann-key-1"),)})
    monkeypatch.setenv("MOESAIC_API_KEY", "ann-key-1")
    assert connect(cluster.address).generate("a", max_tokens=1).token_ids
    for key in ("wrong", ""):
        with pytest.raises(AuthenticationError):
            connect(cluster.address, api_key=key).describe()


def test_what_cannot_be_sent_is_refused_before_any_prompt_is(connect):
    client = connect(f"{LOOPBACK}:0")
    assert client.generate_many([]) == []
    for one_prompt in ("text", [1, 2], [{"role": "user", "content": "a"}], None):
        with pytest.raises(InvalidRequestError, match="takes a list of prompts"):
            client.generate_many(one_prompt)
    with pytest.raises(InvalidRequestError, match="32-bit"):
        client.generate_many(["a", [2**40]])
    with pytest.raises(InvalidRequestError, match="concurrency must be at least 1"):
        client.generate_many(["a"], concurrency=0)
    with pytest.raises(InvalidRequestError, match="does not take temperature"):
        client.score("a", temperature=0)


def test_routed_experts_are_an_array_of_tokens_layers_and_ranks():
    joiner = AnswerJoiner()
    for ids in (range(300, 312), range(312, 318)):
        packed = struct.pack(f"<{len(ids)}H", *ids)
        joiner.add(GenerateReply(routed_experts={"layers": 3, "top_k": 2, "ids": packed}))
    experts = routed_experts(joiner.answers()[0])
    assert (experts.shape, experts[2, 0, 1]) == ((3, 3, 2), 313)
    assert experts.tolist() == np.asarray(experts).tolist() == np.arange(300, 318).reshape(3, 3, 2).tolist()
    with pytest.raises(InvalidRequestError, match="return_routed_experts=True"):
        routed_experts(GenerateReply())
