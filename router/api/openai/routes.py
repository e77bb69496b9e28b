"""The OpenAI routes, as calls on the router's core."""

import time
from typing import TypeVar

from moesaic.router.api.http.call import Call
from moesaic.router.api.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from moesaic.router.api.openai.choices import ChatChoices, CompletionChoices, Json
from moesaic.router.api.openai.responses import AnswerSender, Choices
from moesaic.router.core.deployment import Deployment
from moesaic.router.core.request_path import Router
from moesaic.router.dispatch.fallback import Forwarded
from moesaic.router.dispatch.generation import Generation
from moesaic.router.messages.checked import CheckedRequests, Reader
from moesaic.router.messages.validation import check_count

Result = TypeVar("Result")

MAX_PROMPT_SCORES = 1 << 21  # in a reply that is not streamed


class OpenAiRoutes:
    """The handlers of the OpenAI routes, and of /tokenize and /detokenize."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._started = int(time.time())
        self._sender = AnswerSender()

    async def chat(self, call: Call) -> None:
        with self._router.reading(call.caller):
            deployment, (requests, reply_format) = await self._read(call, ChatBody.read)
        async with self._router.generate(deployment, requests, call.caller) as generation:
            _discard(call, requests)
            await self._answer(call, generation, ChatChoices(deployment, reply_format))

    async def complete(self, call: Call) -> None:
        with self._router.reading(call.caller):
            deployment, (requests, reply_format) = await self._read(call, CompletionBody.read)
        async with self._router.generate(deployment, requests, call.caller, score_each_answer=True) as generation:
            if not reply_format.stream:
                scored_tokens = generation.usage.prompt_tokens * reply_format.answers_per_prompt
                scores = scored_tokens * reply_format.scores_per_prompt_token
                check_count("a reply that is not streamed", scores, "log-probabilities", MAX_PROMPT_SCORES)
            echoes = await self._router.echoes(deployment, requests, call.caller) if reply_format.echo else []
            _discard(call, requests)
            await self._answer(call, generation, CompletionChoices(deployment, reply_format, echoes))

    async def models(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        if name := call.path_params.get("name"):
            await call.reply(self._describe(self._router.find_deployment(name)))
        else:
            await call.reply({"object": "list", "data": list(map(self._describe, self._router.deployments.values()))})

    async def tokenize(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        deployment, (request, add_special_tokens) = await self._read(call, TokenizeBody.read)
        tokens = await self._router.tokenize(deployment, request, call.caller, add_special_tokens)
        await call.reply({"tokens": tokens, "count": len(tokens), "max_model_len": deployment.settings.max_model_len})

    async def detokenize(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        deployment, token_ids = await self._read(call, DetokenizeBody.read)
        await call.reply({"prompt": await self._router.detokenize(deployment, token_ids, call.caller)})

    async def _read(self, call: Call, reader: Reader[Result]) -> tuple[Deployment, Result]:
        return await self._router.read(reader, await call.read_body(), call.caller)

    def _describe(self, deployment: Deployment) -> Json:
        return {
            "id": deployment.settings.name,
            "object": "model",
            "created": self._started,
            "owned_by": "moesaic",
            "root": deployment.settings.source,
            "max_model_len": deployment.settings.max_model_len,
        }

    async def _answer(self, call: Call, generation: Generation | Forwarded, choices: Choices) -> None:
        envelope: Json = {
            "id": f"{choices.id_prefix}-{call.caller.request_id}",
            "object": choices.chunk_object if choices.reply_format.stream else choices.whole_object,
            "created": int(time.time()),
            "model": generation.model,
        }
        await self._sender.send(call, envelope, generation, choices)


def _discard(call: Call, requests: CheckedRequests) -> None:
    requests.discard()
    call.release_body()
