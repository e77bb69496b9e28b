"""The OpenAI routes, as calls on the router's core."""

import time
from collections import defaultdict
from typing import TypeVar

from moesaic.protos.inference_pb2 import GenerateReply, Usage
from moesaic.router.core import Router
from moesaic.router.fallback import Forwarded
from moesaic.router.generation import Generation
from moesaic.router.http.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from moesaic.router.http.call import Call, UnknownModelError
from moesaic.router.http.choices import ChatChoices, CompletionChoices, Json, usage_json
from moesaic.router.replies import join_replies

AnyBody = TypeVar("AnyBody", bound=Body)


class OpenAiRoutes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._settings = router.settings
        self._started = int(time.time())

    async def chat(self, call: Call) -> None:
        with self._router.reading(call.caller):
            body = await self._read(call, ChatBody)
            requests = body.requests()
        async with self._router.generate(requests, call.caller) as generation:
            choices = ChatChoices(self._label, body.logprobs)
            await self._answer(call, body, generation, choices)

    async def complete(self, call: Call) -> None:
        with self._router.reading(call.caller):
            body = await self._read(call, CompletionBody)
            requests = body.requests(self._settings.max_requests)
        async with self._router.generate(requests, call.caller, score_each_answer=True) as generation:
            echoes = []
            for request in requests if body.echo else ():
                text = request.prompt or await self._router.preparer.detokenize(list(request.token_ids))
                echoes += [text] * (body.n or 1)
            choices = CompletionChoices(self._label, body.logprobs is not None, echoes, body.only_echo)
            await self._answer(call, body, generation, choices, answered=not body.only_echo)

    async def models(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        name, context = self._settings.model, self._settings.max_model_len
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "moesaic"}
        model |= {"root": self._settings.source, "max_model_len": context}
        self._check_model(wanted := call.path_params.get("name"))
        await call.reply(model if wanted else {"object": "list", "data": [model]})

    async def tokenize(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        body = await self._read(call, TokenizeBody)
        tokens = await self._router.tokenize(body.request(), call.caller, body.add_special_tokens)
        await call.reply({"tokens": tokens, "count": len(tokens), "max_model_len": self._settings.max_model_len})

    async def detokenize(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        body = await self._read(call, DetokenizeBody)
        await call.reply({"prompt": await self._router.detokenize(body.tokens, call.caller)})

    async def _read(self, call: Call, kind: type[AnyBody]) -> AnyBody:
        body = kind.parse(await call.read_body())
        self._check_model(body.model)
        return body

    def _label(self, token: int) -> bytes:
        return self._router.preparer.tokenizer.token_label(token)

    def _check_model(self, name: str | None) -> None:
        if name and name != self._settings.model:
            raise UnknownModelError(f"this cluster serves '{self._settings.model}', not '{name}'", "model")

    async def _answer(
        self,
        call: Call,
        body: GenerationBody,
        generation: Generation | Forwarded,
        choices: ChatChoices | CompletionChoices,
        answered: bool = True,
    ) -> None:
        envelope: Json = {
            "id": f"{choices.id_prefix}-{call.caller.request_id}",
            "object": choices.chunk_object if body.stream else choices.whole_object,
            "created": int(time.time()),
            "model": generation.model,
        }
        sent = 0  # the generation's own count runs ahead of the stream

        def usage() -> Json:
            total = generation.usage
            so_far = Usage(prompt_tokens=total.prompt_tokens, cached_tokens=total.cached_tokens)
            so_far.completion_tokens = sent if answered else 0
            return usage_json(so_far)

        if not body.stream:
            answers: defaultdict[int, list[GenerateReply]] = defaultdict(list)
            async for reply in generation.replies():
                answers[reply.index].append(reply)
                sent += len(reply.token_ids)
            whole = [choices.whole(join_replies(answers[index])) for index in sorted(answers)]
            await call.reply(envelope | {"choices": whole, "usage": usage()})
            return

        options = body.stream_options
        await call.start_events()
        async for reply in generation.replies():
            sent += len(reply.token_ids)
            chunk = envelope | {"choices": [choices.chunk(reply)]}
            if options.include_usage:
                chunk["usage"] = usage() if options.continuous_usage_stats else None
            await call.event(chunk)
        if options.include_usage:
            await call.event(envelope | {"choices": [], "usage": usage()})
        await call.end_events()
