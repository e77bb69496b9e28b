"""The routes of Anthropic's Messages API, as calls on the router's core."""

import asyncio
import re

from starlette.routing import Route

from moesaic.protos.errors import ContextLengthError
from moesaic.router.admission.byte_budget import ByteBudget
from moesaic.router.api.anthropic.bodies import CountTokensBody, MessagesBody
from moesaic.router.api.anthropic.message_writer import MessageWriter
from moesaic.router.api.http.call import Call, Endpoint
from moesaic.router.api.openai.responses import MAX_UNFINISHED_BYTES
from moesaic.router.core.request_path import Router
from moesaic.router.dispatch.fallback import Forwarded
from moesaic.router.dispatch.generation import Generation

PING_INTERVAL_S = 10.0

_LENGTHS = re.compile(r"is (\d+) tokens: a prompt of (\d+) tokens plus (?:max_tokens of )?(\d+)")


class AnthropicRoutes:
    """The handlers of /v1/messages."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._unfinished = ByteBudget(MAX_UNFINISHED_BYTES, "unfinished messages")

    async def create(self, call: Call) -> None:
        router = self._router
        async with router.open_request(call.caller) as request:
            deployment, (checked, form) = await router.read(MessagesBody.read, await call.read_body(), call.caller)
            try:
                generation = await router.generate(request, deployment, checked)
            except ContextLengthError as error:
                raise ContextLengthError(_in_anthropics_words(str(error))) from None
            call.note_start(request.answered_by, checked)
            request.cleanup.callback(self._unfinished.release, call)
            writer = MessageWriter(call.caller.request_id, generation.model, form.hides_thoughts)
            await (self._send_events if form.stream else self._send_whole)(call, generation, writer)

    async def count_tokens(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        deployment, request = await self._router.read(CountTokensBody.read, await call.read_body(), call.caller)
        await call.reply({"input_tokens": len(await self._router.tokenize(deployment, request, call.caller))})

    async def _send_whole(self, call: Call, generation: Generation | Forwarded, writer: MessageWriter) -> None:
        async for reply in generation.replies():
            writer.add(reply, generation.usage)
            self._unfinished.hold(call, writer.held_bytes)
        await call.reply(writer.whole(generation.usage))

    async def _send_events(self, call: Call, generation: Generation | Forwarded, writer: MessageWriter) -> None:
        await call.start_events()
        pings = asyncio.create_task(_ping(call))
        try:
            async for reply in generation.replies():
                await call.named_events(writer.add(reply, generation.usage))
                self._unfinished.hold(call, writer.held_bytes)
        finally:
            pings.cancel()
        await call.named_events(writer.last_events(generation.usage), is_last=True)


async def _ping(call: Call) -> None:
    """Keep a stream alive. A long prefill or hidden thoughts leave it silent, and agents would give up on it."""
    while True:
        await asyncio.sleep(PING_INTERVAL_S)
        await call.named_events([{"type": "ping"}])


def _in_anthropics_words(message: str) -> str:
    """A context length error in the phrases that tell agents to shorten the conversation or to lower `max_tokens`."""
    if not (lengths := _LENGTHS.search(message)):
        return f"prompt is too long. {message}"
    limit, prompt, output = map(int, lengths.groups())
    if prompt >= limit:
        return f"prompt is too long: {prompt} tokens > {limit - 1} maximum. {message}"
    return f"input length and `max_tokens` exceed context limit: {prompt} + {output} > {limit}. {message}"


def anthropic_routes(router: Router) -> list[Route]:
    routes = AnthropicRoutes(router)
    return [
        Route("/v1/messages", Endpoint(routes.create), methods=["POST"]),
        Route("/v1/messages/count_tokens", Endpoint(routes.count_tokens), methods=["POST"]),
    ]
