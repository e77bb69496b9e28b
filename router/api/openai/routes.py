"""The OpenAI routes, as calls on the router's core."""

import time

from moesaic.router.api.http.call import Call
from moesaic.router.api.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, ReplyFormat, TokenizeBody
from moesaic.router.api.openai.choices import ChatChoices, CompletionChoices
from moesaic.router.api.openai.json_pieces import Json
from moesaic.router.api.openai.responses import AnswerSender
from moesaic.router.core.deployment import Deployment
from moesaic.router.core.request_path import Router
from moesaic.router.messages.checked import Reader, Result
from moesaic.router.messages.validation import check_count

MAX_PROMPT_SCORES = 1 << 21  # in a reply that is not streamed


class OpenAiRoutes:
    """The handlers of the OpenAI routes, and of /tokenize and /detokenize."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._started = int(time.time())
        self._sender = AnswerSender()

    async def chat(self, call: Call) -> None:
        async with self._router.open_request(call.caller) as request:
            deployment, (checked, reply_format) = await self._read(call, ChatBody.read)
            generation = await self._router.generate(request, deployment, checked)
            _check_prompt_scores(generation.usage.prompt_tokens, reply_format)
            call.note_start(request.answered_by, checked)
            await self._sender.send(call, generation, ChatChoices(deployment.preparer, reply_format))

    async def complete(self, call: Call) -> None:
        async with self._router.open_request(call.caller) as request:
            deployment, (checked, reply_format) = await self._read(call, CompletionBody.read)
            generation = await self._router.generate(request, deployment, checked, score_each_answer=True)
            _check_prompt_scores(generation.usage.prompt_tokens * reply_format.answers_per_prompt, reply_format)
            echoes = await deployment.preparer.echoes(checked, request.tenant.name) if reply_format.echo else []
            call.note_start(request.answered_by, checked)
            await self._sender.send(call, generation, CompletionChoices(deployment.preparer, reply_format, echoes))

    async def models(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        if name := call.path_params.get("name"):
            await call.reply(self._describe(self._router.catalog.find(name)))
        else:
            catalog = self._router.catalog
            await call.reply({"object": "list", "data": [self._describe(catalog.find(own)) for own in catalog.names]})

    async def tokenize(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        deployment, request = await self._read(call, TokenizeBody.read)
        tokens = await self._router.tokenize(deployment, request, call.caller)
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


def _check_prompt_scores(scored_tokens: int, reply_format: ReplyFormat) -> None:
    if reply_format.stream:
        return
    per_token = reply_format.scores_per_prompt_token
    if reply_format.prompt_logprobs is not None:
        per_token += reply_format.prompt_logprobs + 1
    check_count("a reply that is not streamed", scored_tokens * per_token, "log-probabilities", MAX_PROMPT_SCORES)
