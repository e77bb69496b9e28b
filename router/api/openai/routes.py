"""The OpenAI routes, as calls on the router's core."""

import time
from collections.abc import Callable
from typing import TypeVar

from moesaic.router.api.http.call import Call
from moesaic.router.api.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    ReplyFormat,
    TokenizeBody,
    check_model,
)
from moesaic.router.api.openai.choices import ChatChoices, CompletionChoices, Json
from moesaic.router.api.openai.responses import AnswerSender, Choices
from moesaic.router.core.request_path import Router
from moesaic.router.dispatch.fallback import Forwarded
from moesaic.router.dispatch.generation import Generation
from moesaic.router.messages.checked import CheckedRequests, Rules
from moesaic.router.messages.validation import check_count
from moesaic.router.text.tokenizer import Tokenizer

Result = TypeVar("Result")

MAX_PROMPT_SCORES = 1 << 21  # in a reply that is not streamed


class OpenAiRoutes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._settings = router.settings
        self._started = int(time.time())
        self._sender = AnswerSender()

    async def chat(self, call: Call) -> None:
        with self._router.reading(call.caller):
            requests, form = await self._read(call, ChatBody.read)
        async with self._router.generate(requests, call.caller) as generation:
            _discard(call, requests)
            await self._answer(call, generation, ChatChoices(self._tokenizer, form), form)

    async def complete(self, call: Call) -> None:
        with self._router.reading(call.caller):
            requests, form = await self._read(call, CompletionBody.read)
        async with self._router.generate(requests, call.caller, score_each_answer=True) as generation:
            if not form.stream:
                scores = generation.usage.prompt_tokens * form.answers_per_prompt * form.scores_per_prompt_token
                check_count("a reply that is not streamed", scores, "log-probabilities", MAX_PROMPT_SCORES)
            echoes = await self._router.echoes(requests, call.caller) if form.echo else []
            _discard(call, requests)
            await self._answer(call, generation, CompletionChoices(self._tokenizer, form, echoes), form)

    async def models(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        name, context = self._settings.deployment.name, self._settings.deployment.max_model_len
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "moesaic"}
        model |= {"root": self._settings.deployment.source, "max_model_len": context}
        check_model(wanted := call.path_params.get("name"), name)
        await call.reply(model if wanted else {"object": "list", "data": [model]})

    async def tokenize(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        request, add_special_tokens = await self._read(call, TokenizeBody.read)
        tokens = await self._router.tokenize(request, call.caller, add_special_tokens)
        await call.reply(
            {"tokens": tokens, "count": len(tokens), "max_model_len": self._settings.deployment.max_model_len}
        )

    async def detokenize(self, call: Call) -> None:
        self._router.access.tenant(call.caller)
        token_ids = await self._read(call, DetokenizeBody.read)
        await call.reply({"prompt": await self._router.detokenize(token_ids, call.caller)})

    async def _read(self, call: Call, reader: Callable[[bytes, Rules], Result]) -> Result:
        return await self._router.read(reader, await call.read_body(), call.caller)

    def _tokenizer(self) -> Tokenizer:
        return self._router.preparer.tokenizer

    async def _answer(
        self, call: Call, generation: Generation | Forwarded, choices: Choices, form: ReplyFormat
    ) -> None:
        envelope: Json = {
            "id": f"{choices.id_prefix}-{call.caller.request_id}",
            "object": choices.chunk_object if form.stream else choices.whole_object,
            "created": int(time.time()),
            "model": generation.model,
        }
        await self._sender.send(call, envelope, generation, choices, form)


def _discard(call: Call, requests: CheckedRequests) -> None:
    requests.discard()
    call.release_body()
