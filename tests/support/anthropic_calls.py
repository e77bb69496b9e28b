"""The anthropic package's client on a cluster, and streams that are held to that package's types."""

import json

import anthropic
import pydantic
from anthropic.types import ErrorResponse, RawMessageStreamEvent

from tests.support.raw_calls import send

_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def anthropic_client(cluster, **keys):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    keys = keys or {"api_key": "none"}
    return cluster.enter_context(anthropic.Anthropic(base_url=cluster.url, max_retries=0, http_client=http, **keys))


def strictly(kind, value):
    """The value, once it has proved to be of that type, with no conversion and no field that the type lacks."""
    kind.model_validate(value, strict=True, extra="forbid")
    return value


def read_events(response):
    assert response.headers["content-type"] == "text/event-stream"
    while line := response.readline():
        event = json.loads(response.readline().removeprefix(b"data: "))
        assert (line.decode(), response.readline()) == (f"event: {event['type']}\n", b"\n")
        if event["type"] == "error":
            strictly(ErrorResponse, event)
        elif event != {"type": "ping"}:
            _EVENT.validate_python(event, strict=True, extra="forbid")
        yield event


def stream_events(cluster, body):
    return read_events(send(cluster, "/v1/messages", body | {"stream": True}).getresponse())


def error_of(connection):
    response = connection.getresponse()
    error = strictly(ErrorResponse, json.load(response))["error"]
    return response.status, error["type"], error["message"]
