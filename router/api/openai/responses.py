"""Sending a generation's replies as events or as one JSON object, without holding up the event loop."""

import asyncio
import time
from collections import defaultdict
from typing import TypeAlias

from pydantic_core import to_json

from moesaic.protos.errors import InvalidRequestError, OverloadedError
from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.api.http.call import Call
from moesaic.router.api.openai.bodies import ReplyFormat
from moesaic.router.api.openai.choices import ChatChoices, CompletionChoices
from moesaic.router.api.openai.json_pieces import Json, JsonArray, Pieces, left_open
from moesaic.router.dispatch.fallback import Forwarded
from moesaic.router.dispatch.generation import Generation
from moesaic.router.messages.join_replies import ReplyJoiner

MAX_WHOLE_REPLY_BYTES = 64 << 20
MAX_UNFINISHED_BYTES = 128 << 20  # of all whole replies together
_ALWAYS_ALLOWED_BYTES = 64 << 10  # so that large replies cannot shut out ordinary ones

Choices: TypeAlias = ChatChoices | CompletionChoices


class _LargeFields:
    """The fields of a choice that can be huge, which are encoded as they grow: `logprobs`, and a `TokenReport`."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._scores: defaultdict[str, JsonArray] = defaultdict(JsonArray)
        self._report = choices.new_report() if choices.reply_format.has_token_report else None

    async def add(self, reply: GenerateReply) -> int:
        """Add what the reply has for these fields, and return its size in bytes."""
        choices = self._choices
        added_bytes = 0
        for number, columns in enumerate(choices.scores(reply)):
            if number:
                await asyncio.sleep(0)
            for name, entries in columns.items():
                added_bytes += self._scores[name].extend(entries)
        if self._report:
            with_prompt = choices.reports_prompt_in_choice or choices.reply_format.stream or not reply.index
            added_bytes += await self._report.add(reply, with_prompt)
            reply.ClearField("prompt_token_ids")
            reply.ClearField("routed_experts")
        return added_bytes

    def encode_envelope(self, envelope: Json) -> list[bytes]:
        """The start of the reply, up to its first choice."""
        beside = self._report.prompt_fields() if self._report and not self._choices.reports_prompt_in_choice else []
        return [left_open(envelope), *beside, b'"choices":[']

    def encode_choice(self, choice: Json) -> list[bytes]:
        pieces = [left_open(choice)]
        if self._report:
            pieces += self._report.prompt_fields() if self._choices.reports_prompt_in_choice else []
            pieces += self._report.answer_fields()
        pieces.append(b'"logprobs":')
        for number, name in enumerate(self._choices.score_names):
            pieces += [b"," if number else b"{", to_json(name), b":", *self._scores[name].encode()]
        return [*pieces, b"}}" if self._choices.score_names else b"null}"]


class AnswerSender:
    """Sends the answers of the OpenAI routes. A router has one, which limits what all unfinished replies hold."""

    def __init__(self) -> None:
        self._unfinished_bytes = 0

    async def send(self, call: Call, generation: Generation | Forwarded, choices: Choices) -> None:
        envelope: Json = {
            "id": f"{choices.id_prefix}-{call.caller.request_id}",
            "object": choices.chunk_object if choices.reply_format.stream else choices.whole_object,
            "created": int(time.time()),
            "model": generation.model,
        }
        if choices.reply_format.stream:
            await _send_events(call, envelope, generation, choices)
        else:
            await call.reply_in_pieces(await self._collect(envelope, generation, choices))

    async def _collect(self, envelope: Json, generation: Generation | Forwarded, choices: Choices) -> list[bytes]:
        joiners: defaultdict[int, ReplyJoiner] = defaultdict(ReplyJoiner)
        large: defaultdict[int, _LargeFields] = defaultdict(lambda: _LargeFields(choices))
        tokens = held_bytes = 0
        try:
            async for reply in generation.replies():
                tokens = reply.usage.completion_tokens or tokens + len(reply.token_ids)
                added_bytes = 0 if reply.index in joiners else choices.echo_bytes(reply.index)
                added_bytes += await large[reply.index].add(reply)
                reply.ClearField("logprobs")
                reply.ClearField("prompt_logprobs")
                joiners[reply.index].add(reply)
                added_bytes += reply.ByteSize()
                held_bytes += added_bytes
                self._unfinished_bytes += added_bytes
                self._check_room(held_bytes)
            envelope["system_fingerprint"] = generation.system_fingerprint or None
            whole = Pieces()
            whole.write(*large[0].encode_envelope(envelope))
            for number, index in enumerate(sorted(joiners)):
                if number:
                    whole.write(b",")
                    await asyncio.sleep(0)
                whole.write(*large.pop(index).encode_choice(choices.whole(joiners.pop(index).whole())))
            whole.write(b'],"usage":', to_json(_usage(generation, tokens, choices.reply_format)), b"}")
        finally:
            self._unfinished_bytes -= held_bytes
        return whole.all()

    def _check_room(self, held_bytes: int) -> None:
        if held_bytes > MAX_WHOLE_REPLY_BYTES:
            raise InvalidRequestError(
                f"the reply would be larger than the limit of {MAX_WHOLE_REPLY_BYTES >> 20} MiB: stream it", "stream"
            )
        if held_bytes > _ALWAYS_ALLOWED_BYTES and self._unfinished_bytes > MAX_UNFINISHED_BYTES:
            raise OverloadedError(
                f"unfinished replies hold over {MAX_UNFINISHED_BYTES >> 20} MiB: stream this one, or try again later"
            )


async def _send_events(call: Call, envelope: Json, generation: Generation | Forwarded, choices: Choices) -> None:
    reply_format = choices.reply_format
    options = reply_format.stream_options
    tokens = 0  # the generation's own count runs ahead of the stream
    has_large_fields = bool(choices.score_names) or reply_format.has_token_report
    has_running_usage = options.include_usage and options.continuous_usage_stats
    await call.start_events()
    async for reply in generation.replies():
        is_first = not tokens
        tokens = reply.usage.completion_tokens if reply.HasField("usage") else tokens + len(reply.token_ids)
        if is_first or has_running_usage:  # otherwise the envelope stays the same, and is encoded only once
            envelope["system_fingerprint"] = generation.system_fingerprint or None
            if options.include_usage:
                envelope["usage"] = _usage(generation, tokens, reply_format) if has_running_usage else None
            opening = left_open(envelope)
        if has_large_fields:
            await call.event(await _large_event(envelope, reply, choices))
        else:
            await call.event(b'%b"choices":[%b"logprobs":null}]}' % (opening, left_open(choices.chunk(reply))))
    if options.include_usage:
        envelope.pop("usage", None)
        await call.event(envelope | {"choices": [], "usage": _usage(generation, tokens, reply_format)})
    await call.end_events()


async def _large_event(envelope: Json, reply: GenerateReply, choices: Choices) -> bytes:
    large = _LargeFields(choices)
    await large.add(reply)
    return b"".join([*large.encode_envelope(envelope), *large.encode_choice(choices.chunk(reply)), b"]}"])


def _usage(generation: Generation | Forwarded, tokens: int, reply_format: ReplyFormat) -> Json:
    completion_tokens = 0 if reply_format.only_echo else tokens
    return {
        "prompt_tokens": generation.usage.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": generation.usage.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": min(generation.usage.reasoning_tokens, completion_tokens)},
    }
