"""/v1/responses on the real Granite."""

import json

import pytest

from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.errors import CheckpointError
from tests.router.api.responses.exchanges import WEATHER, respond
from tests.support.clusters import start_cluster

pytestmark = [pytest.mark.real, pytest.mark.slow, pytest.mark.timeout(1200)]

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}


@pytest.fixture(scope="module")
def client():
    try:
        folder = fetch_model(DEFAULT_MODEL).folder
    except CheckpointError as error:
        if "downloading it" not in str(error):
            raise
        pytest.skip(str(error))
    with start_cluster(folder, {"chat.date": "2026-01-31"}) as cluster:
        yield cluster.openai()


@pytest.mark.parametrize("stream", [False, True])
def test_two_turns_with_a_tool_are_those_of_the_chat_api(client, stream):
    options = {"tools": [WEATHER], "temperature": 0, "max_output_tokens": 64}
    first = respond(client, stream, input=[QUESTION], **options)
    [call] = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    weather = '{"city": "Paris", "temperature_celsius": 18, "conditions": "light rain"}'
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather}
    second = respond(client, stream, input=[result], previous_response_id=first.id, **options)
    assert (second.status, "18" in second.output_text) == ("completed", True)

    options = {"model": first.model, "tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    message = client.chat.completions.create(messages=[QUESTION], **options).choices[0].message
    assert message.tool_calls[0].function.arguments == call.arguments
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": weather}
    chat = client.chat.completions.create(messages=[QUESTION, message, result], **options)
    assert (chat.choices[0].message.content, chat.usage.total_tokens) == (second.output_text, second.usage.total_tokens)
