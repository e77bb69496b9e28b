"""Turning an answer's replies into output items, and into the events that build them."""

import abc
import json
from collections.abc import Mapping

from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, GenerateReply, ToolCall
from moesaic.router.api.openai.json_pieces import Json
from moesaic.router.api.responses.custom_input import CustomInputReader
from moesaic.router.api.responses.ids import item_id
from moesaic.router.api.responses.tools import ToolName


class _OpenItem(abc.ABC):
    """An item that is still being written."""

    id_prefix: str

    def __init__(self, response_id: str, position: int) -> None:
        self._id = item_id(self.id_prefix, response_id, position)
        self._position = position
        self._text = bytearray()  # a list of pieces would take many times the memory

    @abc.abstractmethod
    def item(self, status: str) -> Json: ...

    @abc.abstractmethod
    def _delta_event(self, delta: str) -> Json: ...

    @abc.abstractmethod
    def _closing_events(self) -> list[Json]: ...

    def begin(self) -> list[Json]:
        return [self._item_event("added", self.item("in_progress"))]

    def write(self, delta: str) -> list[Json]:
        self._text += delta.encode()
        return [self._delta_event(delta)] if delta else []

    def end(self, item: Json) -> list[Json]:
        return [*self._closing_events(), self._item_event("done", item)]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self._position, **fields}

    def _item_event(self, kind: str, item: Json) -> Json:
        return {"type": f"response.output_item.{kind}", "output_index": self._position, "item": item}


class _Prose(_OpenItem):
    """An item whose content is one part of text."""

    part_type: str
    item_fields: Mapping[str, object]
    part_fields: Mapping[str, object] = {}
    event_fields: Mapping[str, object] = {}

    def item(self, status: str) -> Json:
        content = [] if status == "in_progress" else [self._part()]
        return {"id": self._id, **self.item_fields, "status": status, "content": content}

    def begin(self) -> list[Json]:
        return [*super().begin(), self._event("content_part.added", content_index=0, part=self._part())]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text.decode(), **self.part_fields}

    def _delta_event(self, delta: str) -> Json:
        return self._event(f"{self.part_type}.delta", content_index=0, delta=delta, **self.event_fields)

    def _closing_events(self) -> list[Json]:
        part = self._part()
        return [
            self._event(f"{self.part_type}.done", content_index=0, text=part["text"], **self.event_fields),
            self._event("content_part.done", content_index=0, part=part),
        ]


class _Reasoning(_Prose):
    id_prefix = "rs"
    part_type = "reasoning_text"
    item_fields: Mapping[str, object] = {"type": "reasoning", "summary": ()}


class _Message(_Prose):
    id_prefix = "msg"
    part_type = "output_text"
    item_fields: Mapping[str, object] = {"type": "message", "role": "assistant"}
    part_fields: Mapping[str, object] = {"annotations": (), "logprobs": ()}
    event_fields: Mapping[str, object] = {"logprobs": ()}


class _FunctionCall(_OpenItem):
    id_prefix = "fc"

    def __init__(self, response_id: str, position: int, call_id: str, tool: ToolName) -> None:
        super().__init__(response_id, position)
        self._names = {"id": self._id, "call_id": call_id, "name": tool.name}
        if tool.namespace:
            self._names["namespace"] = tool.namespace

    def is_whole(self) -> bool:
        return _is_json(self._text)

    def item(self, status: str) -> Json:
        return {"type": "function_call", **self._names, "arguments": self._text.decode(), "status": status}

    def _delta_event(self, delta: str) -> Json:
        return self._event("function_call_arguments.delta", delta=delta)

    def _closing_events(self) -> list[Json]:
        return [self._event("function_call_arguments.done", arguments=self._text.decode())]


class _CustomCall(_FunctionCall):
    id_prefix = "ctc"

    def __init__(self, response_id: str, position: int, call_id: str, tool: ToolName) -> None:
        super().__init__(response_id, position, call_id, tool)
        self._arguments = bytearray()
        self._reader = CustomInputReader()

    def is_whole(self) -> bool:
        return _is_json(self._arguments)

    def write(self, delta: str) -> list[Json]:
        self._arguments += delta.encode()
        return super().write(self._reader.push(delta))

    def item(self, status: str) -> Json:
        return {"type": "custom_tool_call", **self._names, "input": self._text.decode()}

    def _delta_event(self, delta: str) -> Json:
        return self._event("custom_tool_call_input.delta", delta=delta)

    def _closing_events(self) -> list[Json]:
        return [self._event("custom_tool_call_input.done", input=self._text.decode())]


class Output:
    """The output of one response. A whole response and a stream take the same path.

    A call that is cut off gets no `done` event and is not among the items, since agents run every call that they find,
    whatever its status says.
    """

    def __init__(self, response_id: str, tool_names: Mapping[str, ToolName]) -> None:
        self.items: list[Json] = []  # those that have ended
        self.is_out_of_tokens = False
        self._has_lost_a_call = False
        self._response_id = response_id
        self._tool_names = tool_names
        self._open: _OpenItem | None = None
        self._begun_items = 0

    @property
    def status(self) -> str:
        return "incomplete" if self.is_out_of_tokens or self._has_lost_a_call else "completed"

    def add(self, reply: GenerateReply) -> list[Json]:
        """Take the next reply, and return its events."""
        events = []
        calls = list(reply.tool_calls)
        while calls and not calls[0].id:  # the rest of a call comes before whatever follows that call
            events += self._write_call(calls.pop(0))
        if reply.reasoning:
            events += self._write_prose(_Reasoning, reply.reasoning)
        if reply.text:
            events += self._write_prose(_Message, reply.text)
        for call in calls:
            events += self._write_call(call)
        if reply.finish_reason:
            self.is_out_of_tokens = reply.finish_reason == FINISH_REASON_LENGTH
            if not self._begun_items:
                events += self._write_prose(_Message, "")
            events += self._end_item()
        return events

    def _write_prose(self, kind: type[_Prose], text: str) -> list[Json]:
        if isinstance(self._open, kind):
            return self._open.write(text)
        return self._begin_item(kind(self._response_id, self._begun_items), text)

    def _write_call(self, call: ToolCall) -> list[Json]:
        if not call.id:
            return self._open.write(call.arguments) if isinstance(self._open, _FunctionCall) else []
        tool = self._tool_names.get(call.name) or ToolName(call.name)
        kind = _CustomCall if tool.is_custom else _FunctionCall
        return self._begin_item(kind(self._response_id, self._begun_items, call.id, tool), call.arguments)

    def _begin_item(self, item: _OpenItem, text: str) -> list[Json]:
        events = self._end_item()
        self._open = item
        self._begun_items += 1
        return events + item.begin() + item.write(text)

    def _end_item(self) -> list[Json]:
        ending = self._open
        self._open = None
        if not ending:
            return []
        if isinstance(ending, _FunctionCall) and (self.is_out_of_tokens or not ending.is_whole()):
            self._has_lost_a_call = True
            return []
        item = ending.item("incomplete" if self.is_out_of_tokens else "completed")
        self.items.append(item)
        return ending.end(item)


def _is_json(text: bytearray) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
