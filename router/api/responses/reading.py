"""The readers of /v1/responses, which run in the sandbox when there is much to read.

Only the router has the store, and only a reader may parse a body. So a body that refers to earlier responses is read
twice: once to learn which they are, and once together with them.
"""

from dataclasses import dataclass

from pydantic_core import from_json, to_json

from moesaic.protos.errors import InvalidRequestError
from moesaic.router.api.openai.json_pieces import Json
from moesaic.router.api.responses.body import ResponsesBody, check_items
from moesaic.router.api.responses.ids import response_id_of
from moesaic.router.api.responses.items import chat_messages, item_type, tools_in
from moesaic.router.api.responses.store import StoredResponse
from moesaic.router.api.responses.tools import Toolbox, ToolName, tidy_choice, tidy_tools
from moesaic.router.messages.build_request import build_request
from moesaic.router.messages.checked import CheckedRequests, checked_for_generating
from moesaic.router.messages.json_fields import json_shape
from moesaic.router.messages.served_models import ServedModel, find_model, key_of_body
from moesaic.router.messages.validation import MAX_TOOLS, check_count

MAX_REFERENCED_RESPONSES = 1024
MAX_REPEATED_VALUES = 1 << 17  # of JSON. The event loop decodes them for three events of a stream.
_MAX_ID_LENGTH = 128


@dataclass(frozen=True)
class References:
    """The earlier responses that a body needs."""

    previous_id: str | None
    by_item: dict[str, str]  # for each response that an item_reference points into, one such item's id


@dataclass(frozen=True)
class ResponseRequest:
    """A request that has been read. Its large parts are JSON, which is cheap to unpickle and to keep."""

    checked: CheckedRequests
    stream: bool
    tool_names: dict[str, ToolName]
    settings: bytes  # an object with the request's fields that a response repeats
    conversation: bytes | None  # an array of all its items, if the response is to be stored

    @property
    def kept_bytes(self) -> int:
        """What is needed until the response ends."""
        return len(self.settings) + len(self.conversation or b"")


def read_body(content: bytes, models: list[ServedModel]) -> tuple[str, ResponseRequest | References]:
    name, body = ResponsesBody.read(content, models)
    item_ids = [_referenced_id(item) for item in body.items() if item_type(item) == "item_reference"]
    if not (item_ids or body.previous_response_id):
        return name, _request(body, body.items(), find_model(models, name))
    by_item = {response_id_of(one): one for one in item_ids}
    check_count("input", len(by_item), "responses that its references point into", MAX_REFERENCED_RESPONSES)
    return name, References((body.previous_response_id or "")[:_MAX_ID_LENGTH] or None, by_item)


def with_history(content: bytes, previous: StoredResponse | None, referenced: list[StoredResponse]) -> list[bytes]:
    """The lines that `read_with_history` takes. The body is the last, since it alone may have line breaks."""
    earlier = [previous.conversation, previous.output] if previous else [b"[]", b"[]"]
    return [b"%d" % len(referenced), *earlier, *(response.output for response in referenced), content]


def read_with_history(content: bytes, models: list[ServedModel]) -> tuple[str, ResponseRequest]:
    count = int(content[: content.index(b"\n")])
    _, earlier_input, earlier_output, *outputs, content = content.split(b"\n", 3 + count)
    _, body = ResponsesBody.read(content, models)
    known = {item["id"]: item for output in outputs for item in from_json(output)}
    items = [*from_json(earlier_input), *from_json(earlier_output), *(_resolved(one, known) for one in body.items())]
    check_items(items)
    model = find_model(models, body.model, key_of_body(dict(body), items))  # by how the whole conversation began
    return model.id, _request(body, items, model)


def _referenced_id(reference: Json) -> str:
    return str(reference.get("id"))[:_MAX_ID_LENGTH]


def _resolved(item: Json, known: dict[str, Json]) -> Json:
    """The item, or the one that it refers to. That is used up, so a small body cannot multiply a large item."""
    if item_type(item) != "item_reference":
        return item
    if (item_id := _referenced_id(item)) not in known:
        raise InvalidRequestError(f"the item '{item_id}' is not stored, or input refers to it twice", "input")
    return known.pop(item_id)


def _request(body: ResponsesBody, items: list[Json], model: ServedModel) -> ResponseRequest:
    tools = tidy_tools(body.tools)
    added_tools = tools_in(items)
    check_count("input", len(added_tools), "tools", MAX_TOOLS)
    choice = tidy_choice(body.tool_choice)
    toolbox = Toolbox(tools, tidy_tools(added_tools), choice)
    options = body.options()
    options["tools"] = toolbox.functions()
    options["tool_choice"] = toolbox.choice
    messages = chat_messages(body.instructions, items)
    if not messages:
        raise InvalidRequestError("input is missing or has no messages", "input")
    checked = checked_for_generating([build_request(messages, options)], model)
    text_format = body.text.format or {"type": "text"}
    settings = {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "max_output_tokens": options["max_tokens"],
        "temperature": body.temperature,
        "top_p": body.top_p,
        "reasoning": {"effort": options["reasoning_effort"], "summary": None},
        "text": {"format": {"name": "response"} | text_format if text_format["type"] == "json_schema" else text_format},
        "truncation": "disabled",
        "metadata": body.metadata,
    }
    encoded = to_json(settings, inf_nan_mode="null")
    if len(encoded) > MAX_REPEATED_VALUES:
        check_count(
            "what a response repeats, such as tools,", json_shape(encoded).values, "values", MAX_REPEATED_VALUES
        )
    conversation = to_json(items) if body.store else None
    return ResponseRequest(checked, body.stream, toolbox.names(), encoded, conversation)
