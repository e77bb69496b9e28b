"""Replies as OpenAI's choices. A whole answer and a piece of a stream take the same path."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from moesaic.protos.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    Alternative,
    GenerateReply,
    TokenLogprob,
    ToolCall,
    Usage,
)

Json: TypeAlias = dict[str, Any]
Label: TypeAlias = Callable[[int], bytes]

_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length", FINISH_REASON_TOOL_CALLS: "tool_calls"}


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _spelt(label: bytes) -> str:
    try:
        return label.decode()
    except UnicodeDecodeError:  # a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in label)


class ChatChoices:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, label: Label, with_logprobs: bool) -> None:
        self._label = label
        self._with_logprobs = with_logprobs
        self._begun: set[int] = set()

    def chunk(self, reply: GenerateReply) -> Json:
        delta: Json = {"content": reply.text}
        if reply.index not in self._begun:  # with the first token, since load tools count every chunk as one
            self._begun.add(reply.index)
            delta["role"] = "assistant"
        if reply.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call_json(call) for call in reply.tool_calls]
        return self._choice(reply, "delta", delta)

    def whole(self, reply: GenerateReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": list(map(_call_json, reply.tool_calls))}
        return self._choice(reply, "message", message)

    def _choice(self, reply: GenerateReply, name: str, content: Json) -> Json:
        if reply.reasoning:  # clients know it under either name
            content["reasoning"] = content["reasoning_content"] = reply.reasoning
        logprobs = None
        if self._with_logprobs:
            entries = [self._scored(e) | {"top_logprobs": list(map(self._scored, e.top))} for e in reply.logprobs]
            logprobs = {"content": entries}
        finish_reason = _FINISH_REASONS.get(reply.finish_reason)
        return {"index": reply.index, name: content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _scored(self, entry: TokenLogprob | Alternative) -> Json:
        label = self._label(entry.token_id)
        return {"token": _spelt(label), "logprob": entry.logprob, "bytes": list(label)}


def _call_json(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class CompletionChoices:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, label: Label, with_logprobs: bool, echoes: Iterable[str], only_echo: bool) -> None:
        """`echoes` has the text that opens each answer, if any does."""
        self._label = label
        self._with_logprobs = with_logprobs
        self._echoes = dict(enumerate(echoes))
        self._only_echo = only_echo
        self._offsets: defaultdict[int, int] = defaultdict(int)

    def chunk(self, reply: GenerateReply) -> Json:
        text, entries, finish_reason = reply.text, reply.logprobs, _FINISH_REASONS.get(reply.finish_reason)
        if self._only_echo:
            text, finish_reason = "", finish_reason and "length"
        logprobs, echo = None, self._echoes.pop(reply.index, "")
        if self._with_logprobs:
            logprobs = self._logprobs(
                reply.index, echo, [*reply.prompt_logprobs, *([] if self._only_echo else entries)]
            )
        return {"index": reply.index, "text": echo + text, "logprobs": logprobs, "finish_reason": finish_reason}

    whole = chunk

    def _logprobs(self, index: int, echo: str, entries: list[TokenLogprob]) -> Json:
        labels, offsets = [self._label(entry.token_id) for entry in entries], []
        for label in labels:
            offsets.append(self._offsets[index])
            if echo and len(offsets) == 1 and not echo.encode().startswith(label):
                continue  # a BOS that the tokenizer added
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in label)  # the characters that begin in it
        return {
            "tokens": list(map(_spelt, labels)),
            "token_logprobs": [entry.logprob if entry.HasField("logprob") else None for entry in entries],
            "top_logprobs": [self._top(entry) if entry.HasField("logprob") else None for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """With the token itself. Of two that are spelt alike, the likelier stays."""
        top: dict[str, float] = {}
        scored: list[TokenLogprob | Alternative] = [*entry.top, entry]
        for one in scored:
            top.setdefault(_spelt(self._label(one.token_id)), one.logprob)
        return top
