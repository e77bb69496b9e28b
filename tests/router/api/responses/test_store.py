"""Stored responses."""

import openai
import pytest

from tests.router.api.responses.exchanges import last_prompt, respond, say
from tests.support.scripted import ScriptedCluster


@pytest.fixture(autouse=True)
def _short_answers(cluster):
    say(cluster, "ok")


def assert_unknown(client, response_id):
    for action in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            action(response_id)
    with pytest.raises(openai.BadRequestError, match="is not stored") as refusal:
        client.responses.create(input="hi", previous_response_id=response_id)
    assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_can_be_fetched_until_it_is_deleted(client, stream):
    response = respond(client, stream, input="hi", metadata={"a": "b"})
    assert client.responses.retrieve(response.id).to_dict() == response.to_dict()
    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        client.responses.retrieve(response.id, stream=True)
    client.responses.delete(response.id)
    assert_unknown(client, response.id)


def test_store_false_keeps_nothing(client):
    assert_unknown(client, respond(client, input="hi", store=False).id)


def test_a_long_conversation_outlives_its_first_response_but_not_its_instructions(cluster, client):
    long_text = "a\n" * 10_000  # so that the sandbox reads it
    first = respond(client, input=long_text, instructions="old")
    second = respond(client, input="b", previous_response_id=first.id)
    client.responses.delete(first.id)
    respond(client, input="c", instructions="new", previous_response_id=second.id)
    answer = "</s>[assistant]ok</s>[user]"
    assert last_prompt(cluster) == f"<s>[system]new</s>[user]{long_text}{answer}b{answer}c</s>[assistant]"


def test_a_tenant_can_neither_reach_nor_push_out_anothers_responses(cluster, client):
    bob = cluster.openai("bob-key")
    his = respond(bob, input="secret")
    assert_unknown(client, his.id)
    with pytest.raises(openai.BadRequestError, match="is not stored"):
        client.responses.create(input=[{"type": "item_reference", "id": his.output[0].id}])
    with pytest.raises(openai.AuthenticationError):
        cluster.openai("wrong").responses.retrieve(his.id)

    hers = []
    for _ in range(8):
        hers.append(respond(client, input="hi", metadata={"padding": "a" * 45_000}).id)
        client.responses.retrieve(hers[0])
    assert_unknown(client, hers[1])
    assert_unknown(client, respond(client, input="hi", metadata={"padding": "a" * 200_000}).id)
    assert client.responses.retrieve(hers[-1]).id == hers[-1]
    assert bob.responses.retrieve(his.id).output_text == "ok"


def test_earlier_responses_count_towards_a_requests_size(folder):
    with ScriptedCluster(folder) as cluster:
        say(cluster, "ok")
        client = cluster.openai()
        items = [{"type": "reasoning", "encrypted_content": "a" * (5 << 20)}, {"role": "user", "content": "hi"}]
        first = client.responses.create(input=items)
        with pytest.raises(openai.BadRequestError, match=r"responses that it refers to.*limit is 8,388,608"):
            client.responses.create(input=items, previous_response_id=first.id)
