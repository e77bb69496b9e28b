"""Scripted answers, and requests whose replies are checked against the openai package's types."""

import json

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.tokenizers import EOS, chat_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "The weather in a city.", "parameters": CITY}
PATCH = {"type": "custom", "name": "patch"}

TOKENIZER = chat_tokenizer("hermes")
_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def say(cluster, text):
    cluster.script.tokens = [*TOKENIZER.encode(text).ids, EOS]


def last_prompt(cluster):
    return TOKENIZER.decode(cluster.script.prompts[-1], skip_special_tokens=False)


def strict_event(data):
    return _EVENT.validate_json(data, strict=True, extra="forbid")


def raw_events(client, **request):
    """The data of each event, as it comes."""
    with client.responses.with_streaming_response.create(**request, stream=True) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                yield line.removeprefix("data: ")


def stream_events(client, **request):
    events = list(map(strict_event, raw_events(client, **request)))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    return events


def respond(client, stream=False, **request):
    """The response. If it is streamed, its deltas and `done` events must add up to its items."""
    if not stream:
        reply = client.responses.with_raw_response.create(**request)
        return Response.model_validate_json(reply.content, strict=True, extra="forbid")
    events = stream_events(client, **request)
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        assert "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id) == text_of(item)
    return response


def text_of(item):
    match item.type:
        case "function_call":
            return item.arguments
        case "custom_tool_call":
            return item.input
    return item.content[0].text


def summary(response):
    return [(item.type, text_of(item)) for item in response.output]
