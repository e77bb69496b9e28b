"""Sending one response, as events or as one JSON object."""

import time
from collections.abc import Callable

from pydantic_core import from_json, to_json

from moesaic.protos.errors import InvalidRequestError, MoesaicError, OverloadedError
from moesaic.router.api.http.call import Call
from moesaic.router.api.openai.json_pieces import Json
from moesaic.router.api.openai.responses import MAX_WHOLE_REPLY_BYTES
from moesaic.router.api.responses.ids import new_response_id
from moesaic.router.api.responses.output import Output
from moesaic.router.api.responses.reading import ResponseRequest
from moesaic.router.api.responses.store import StoredResponse
from moesaic.router.dispatch.fallback import Forwarded
from moesaic.router.dispatch.generation import Generation


class ResponseSender:
    """Sends the response to one request."""

    def __init__(self, call: Call, request: ResponseRequest, generation: Generation | Forwarded) -> None:
        self._call = call
        self._request = request
        self._generation = generation
        self._id = new_response_id()
        self._created_s = int(time.time())
        self._output = Output(self._id, request.tool_names)
        self._sent_events = 0

    async def send(self, hold: Callable[[int], None], keep: Callable[[str, StoredResponse], None]) -> None:
        """`hold` is told how much memory the response takes, and may raise. `keep` stores the response."""
        is_streamed = self._request.stream
        if is_streamed:
            await self._call.start_events()
            for kind in ("created", "in_progress"):
                await self._send_events([_state_event(kind, self._response("in_progress"))])
        try:
            await self._generate(hold)
        except MoesaicError as error:
            if is_streamed:
                code = "rate_limit_exceeded" if isinstance(error, OverloadedError) else "server_error"
                failed = self._response("failed", error={"code": code, "message": str(error)})
                await self._send_events([_state_event("failed", failed)])
            raise  # which adds the error event on which the openai package raises
        response = self._finished_response()
        if self._request.conversation:  # first, since the client may continue as soon as it has the response
            keep(self._id, response)
        if is_streamed:
            await self._send_events([_state_event(self._output.status, response)], is_last=True)
        else:
            await self._call.reply_in_pieces(response.pieces())

    async def _generate(self, hold: Callable[[int], None]) -> None:
        """Collect the output, and stream it if asked to. A stream keeps it too, since its last event repeats it."""
        output_bytes = 0
        async for reply in self._generation.replies():
            output_bytes += reply.ByteSize()
            if output_bytes > MAX_WHOLE_REPLY_BYTES:
                raise InvalidRequestError(
                    f"the response would be larger than the limit of {MAX_WHOLE_REPLY_BYTES >> 20} MiB",
                    "max_output_tokens",
                )
            hold(self._request.kept_bytes + output_bytes)
            events = self._output.add(reply)
            if self._request.stream:
                await self._send_events(events)

    def _finished_response(self) -> StoredResponse:
        usage = self._generation.usage
        fields: Json = {
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            }
        }
        if self._output.status == "completed":
            fields["completed_at"] = int(time.time())
        else:
            fields["incomplete_details"] = {"reason": "max_output_tokens" if self._output.is_out_of_tokens else None}
        return self._response(self._output.status, **fields)

    def _response(self, status: str, **fields: object) -> StoredResponse:
        own = {
            "id": self._id,
            "object": "response",
            "created_at": self._created_s,
            "model": self._generation.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        head = b'%b,%b,"output":' % (to_json(own | fields)[:-1], self._request.settings[1:-1])
        return StoredResponse(head, to_json(self._output.items), self._request.conversation or b"[]")

    async def _send_events(self, events: list[Json], is_last: bool = False) -> None:
        for event in events:
            event["sequence_number"] = self._sent_events
            self._sent_events += 1
        await self._call.named_events(events, is_last)


def _state_event(kind: str, response: StoredResponse) -> Json:
    return {"type": f"response.{kind}", "response": from_json(b"".join(response.pieces()))}
