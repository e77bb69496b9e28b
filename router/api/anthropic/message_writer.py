"""Turning a generation's replies into Anthropic's message and events. A whole answer takes the path of a stream."""

import io
import json

from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, GenerateReply, Usage
from moesaic.router.api.anthropic.signatures import signature_of
from moesaic.router.api.openai.json_pieces import Json


class MessageWriter:
    """Writes the answer to one request."""

    def __init__(self, request_id: str, model: str, hides_thoughts: bool) -> None:
        self._envelope = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": model}
        self.held_bytes = 0  # roughly
        self._hides_thoughts = hides_thoughts
        self._has_started = False
        self._blocks: list[Json] = []  # those that are complete
        self._open_block: Json = {}
        self._open_text = io.StringIO()  # that block's text, thoughts or arguments
        self._has_cut_call = False
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._events: list[Json] = []

    def add(self, reply: GenerateReply, usage: Usage) -> list[Json]:
        """Take the next reply, and return its events."""
        self._events = []
        self.held_bytes += reply.ByteSize()
        if not self._has_started:  # only now is it known how much of the prompt was cached
            self._has_started = True
            message = self._envelope | {"content": [], "usage": _prompt_usage(usage) | {"output_tokens": 0}}
            self._events.append({"type": "message_start", "message": message | self._ending})
        calls = list(reply.tool_calls)
        if calls and not calls[0].id:  # the end of the open call comes before any text that follows it
            self._add_arguments(calls.pop(0).arguments)
        if reply.reasoning:
            self._add_thoughts(reply.reasoning)
        if reply.text:
            self._add_text(reply.text)
        for call in calls:
            if call.id:
                self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            self._add_arguments(call.arguments)
        if reply.finish_reason:
            self._close()
            self._ending = {"stop_reason": self._stop_reason(reply), "stop_sequence": reply.stop_string or None}
        return self._events

    def last_events(self, usage: Usage) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending, "usage": _usage(usage)}, {"type": "message_stop"}]

    def whole(self, usage: Usage) -> Json:
        return self._envelope | {"content": self._blocks, **self._ending, "usage": _usage(usage)}

    def _add_thoughts(self, thoughts: str) -> None:
        if self._open_block.get("type") != "thinking":
            self._open({"type": "thinking", "thinking": "", "signature": ""})
        self._open_text.write(thoughts)
        if not self._hides_thoughts:
            self._send_delta({"type": "thinking_delta", "thinking": thoughts})

    def _add_text(self, text: str) -> None:
        if self._open_block.get("type") != "text":
            self._open({"type": "text", "text": ""})
        self._open_text.write(text)
        self._send_delta({"type": "text_delta", "text": text})

    def _add_arguments(self, arguments: str) -> None:
        if arguments:
            self._open_text.write(arguments)
            self._send_delta({"type": "input_json_delta", "partial_json": arguments})

    def _send_delta(self, delta: Json) -> None:
        self._events.append({"type": "content_block_delta", "index": len(self._blocks), "delta": delta})

    def _open(self, block: Json) -> None:
        self._close()
        self._open_block = block
        self._open_text = io.StringIO()
        self._events.append({"type": "content_block_start", "index": len(self._blocks), "content_block": block})

    def _close(self) -> None:
        """End the open block. A call that was cut off is left out, and gets no stop event: an agent would run it."""
        text = self._open_text.getvalue()
        fields: Json
        match self._open_block.get("type"):
            case None:
                return
            case "text":
                fields = {"text": text}
            case "thinking":
                signature = signature_of(text if self._hides_thoughts else "")
                fields = {"thinking": "" if self._hides_thoughts else text, "signature": signature}
                self._send_delta({"type": "signature_delta", "signature": signature})
            case _:
                try:
                    fields = {"input": json.loads(text)}
                except (ValueError, RecursionError):
                    self._has_cut_call = True
                    return
        self._events.append({"type": "content_block_stop", "index": len(self._blocks)})
        self._blocks.append(self._open_block | fields)

    def _stop_reason(self, reply: GenerateReply) -> str:
        if reply.finish_reason == FINISH_REASON_LENGTH or self._has_cut_call:
            return "max_tokens"
        if reply.stop_string:
            return "stop_sequence"
        return "tool_use" if any(block["type"] == "tool_use" for block in self._blocks) else "end_turn"


def _prompt_usage(usage: Usage) -> Json:
    """Anthropic's three counts add up to the prompt, so `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
    }


def _usage(usage: Usage) -> Json:
    details = {"thinking_tokens": usage.reasoning_tokens}
    return _prompt_usage(usage) | {"output_tokens": usage.completion_tokens, "output_tokens_details": details}
