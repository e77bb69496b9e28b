"""The anthropic package on the real Granite."""

import pytest
from anthropic.types import Message

from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.errors import CheckpointError
from tests.support.anthropic_calls import anthropic_client, strictly
from tests.support.clusters import start_cluster

pytestmark = [pytest.mark.real, pytest.mark.slow, pytest.mark.timeout(1200)]

WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.fixture(scope="module")
def granite():
    try:
        folder = fetch_model(DEFAULT_MODEL).folder
    except CheckpointError as error:
        if "downloading it" not in str(error):
            raise
        pytest.skip(str(error))
    with start_cluster(folder) as cluster:
        yield cluster


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_anthropic_package_finishes_a_conversation_with_a_tool(granite, is_streamed):
    messages = anthropic_client(granite).messages
    history = [{"role": "user", "content": "What is the weather in Paris?"}]
    fields = {"model": granite.client.describe().name, "max_tokens": 80, "tools": [WEATHER], "messages": history}
    fields["extra_body"] = {"temperature": 0, "chat_template_kwargs": {"date": "2026-01-31"}}

    def ask():
        if is_streamed:
            with messages.stream(**fields) as stream:
                return stream.get_final_message()
        raw = messages.with_raw_response.create(**fields)
        strictly(Message, raw.http_response.json())
        return raw.parse()

    first = ask()
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    weather = '{"city": "Paris", "temperature_celsius": 18, "conditions": "light rain"}'
    history.append({"role": "assistant", "content": first.content})
    history.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": weather}]})
    second = ask()
    assert (second.stop_reason, "18" in second.content[0].text) == ("end_turn", True)
    assert second.usage.cache_read_input_tokens > 0
