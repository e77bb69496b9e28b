"""Turning the chunks of another server's stream into `GenerateReply`s, which keep inference.proto's promises."""

import secrets
from collections.abc import AsyncIterable, AsyncIterator

import pydantic_core

from moesaic.protos.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    GenerateReply,
    ToolCall,
    Usage,
)
from moesaic.router.messages.openai_stream import BrokenStreamError, CallPiece, Choice, Chunk, TokenCounts

MAX_ARGUMENTS_BYTES = 4 << 20  # of the open calls of all of a request's answers

# Any other reason, such as "abort" or "content_filter", says that the answer is not whole.
_FINISH_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "stop_sequence", "tool_calls"), FINISH_REASON_STOP),
    **dict.fromkeys(("length", "model_length"), FINISH_REASON_LENGTH),
}


class _Answer:
    """One of the n answers. Its calls go out one after another, and only a call's first piece has an id and a name."""

    def __init__(self, arguments_limit_bytes: int) -> None:
        self.is_finished = False
        self._limit_bytes = arguments_limit_bytes
        self._calls = 0
        self._first_piece: CallPiece | None = None  # of the open call
        self._arguments = bytearray()

    def reply(self, choice: Choice) -> GenerateReply:
        reply = GenerateReply(index=choice.index, text=choice.new_text, reasoning=choice.new_reasoning)
        for piece in choice.new_calls:
            self._add_piece(piece, reply)
        if choice.finish_reason:
            if choice.finish_reason not in _FINISH_REASONS:
                raise BrokenStreamError(f"ended the answer early, for the reason '{choice.finish_reason}'")
            if choice.finish_reason == "tool_calls" and not self._calls:
                raise BrokenStreamError("ended the answer with tool calls, but sent none")
            self.is_finished = True
            reply.finish_reason = _FINISH_REASONS[choice.finish_reason]
            if reply.finish_reason == FINISH_REASON_STOP and self._calls:
                self._end_call(reply)
                reply.finish_reason = FINISH_REASON_TOOL_CALLS
            elif isinstance(choice.stop_reason, str):
                reply.stop_string = choice.stop_reason
        return reply

    def _add_piece(self, piece: CallPiece, reply: GenerateReply) -> None:
        given = piece.function.arguments or ""
        arguments = given if isinstance(given, str) else pydantic_core.to_json(given).decode()
        call = ToolCall(arguments=arguments)
        if not self._continues(piece):
            if not piece.function.name:
                raise BrokenStreamError("sent a tool call without a name, or mixed the pieces of two calls")
            self._end_call(reply)
            self._first_piece = piece
            self._calls += 1
            call.id = piece.id or f"call_{secrets.token_hex(12)}"
            call.name = piece.function.name
        call.index = self._calls - 1
        self._arguments += arguments.encode()
        if len(self._arguments) > self._limit_bytes:
            raise BrokenStreamError(f"sent a tool call of over {self._limit_bytes:,} bytes")
        reply.tool_calls.append(call)

    def _continues(self, piece: CallPiece) -> bool:
        """Servers differ: some repeat the id or the name in every piece, and some give all calls one index or none."""
        first = self._first_piece
        if not first or piece.index not in (first.index, None):
            return False
        if not piece.function.name:
            return True
        if piece.id:
            return piece.id == first.id
        return piece.function.name == first.function.name and piece.index is not None

    def _end_call(self, reply: GenerateReply) -> None:
        if not self._first_piece:
            return
        if not self._arguments.strip():
            reply.tool_calls.add(index=self._calls - 1, arguments="{}")
        elif not _is_object(self._arguments):
            raise BrokenStreamError("sent a tool call whose arguments are not a JSON object")
        self._arguments.clear()


async def write_replies(chunks: AsyncIterable[Chunk], answers: int, model: str) -> AsyncIterator[GenerateReply]:
    """Yield the replies, or raise if any answer lacks its end. `model` stands in if the server names none."""
    states = [_Answer(MAX_ARGUMENTS_BYTES // answers) for _ in range(answers)]
    unfinished = answers
    counts = TokenCounts()
    pieces = 0
    fingerprint = None
    is_first = True
    last = None  # it waits for the usage, which comes after it
    async for chunk in chunks:
        counts = chunk.usage or counts
        model = chunk.model or model
        fingerprint = chunk.system_fingerprint or fingerprint
        for choice in chunk.choices or ():
            if not (choice.has_output or choice.finish_reason):
                continue
            if not 0 <= choice.index < answers:
                raise BrokenStreamError("sent an answer that was not asked for")
            if states[choice.index].is_finished:
                if choice.has_output or choice.finish_reason not in _FINISH_REASONS:
                    raise BrokenStreamError("went on with an answer that it had ended")
                continue
            reply = states[choice.index].reply(choice)
            if choice.has_output:
                pieces += 1
            if reply.finish_reason:
                unfinished -= 1
            if is_first:
                is_first = False
                reply.MergeFrom(GenerateReply(model=model, system_fingerprint=fingerprint))
            if unfinished:
                yield reply
            else:
                last = reply
    if last is None:
        raise BrokenStreamError("ended the stream before the answer was whole")
    last.usage.CopyFrom(_usage(counts, pieces))
    last.usage.SetInParent()
    if answers > 1:  # llama.cpp counts only one of them
        last.usage.completion_tokens = max(last.usage.completion_tokens, pieces)
    yield last


def _usage(counts: TokenCounts, pieces: int) -> Usage:
    """If the server gives no counts, each piece of output counts as a token."""
    usage = Usage(prompt_tokens=counts.prompt_tokens, completion_tokens=counts.completion_tokens or pieces)
    if details := counts.prompt_tokens_details:
        usage.cached_tokens = min(details.cached_tokens or 0, usage.prompt_tokens)
    if details := counts.completion_tokens_details:
        usage.reasoning_tokens = min(details.reasoning_tokens or 0, usage.completion_tokens)
    return usage


def _is_object(text: bytearray) -> bool:
    try:
        return isinstance(pydantic_core.from_json(text, allow_inf_nan=False), dict)
    except ValueError:
        return False
